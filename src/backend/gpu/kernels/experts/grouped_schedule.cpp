#include "backend/gpu/kernels/experts/grouped_gemm.h"
#include "backend/gpu/kernels/experts/share.h"

namespace halfweight::gpu {

bool can_norm_and_choose(const DeviceInfo& device, const MatrixShape& router, int tokens) {
  constexpr int kMostTiles = 8;  // Of one block, which holds them in shared memory.
  const int columns = ceil_div(router.columns, kRouterBlocks * format::kTileColumns);
  return device.kernel_set == KernelSet::kHopper && router.codec == kRouterCodec && columns <= kMaxRouterColumns &&
         columns * ceil_div(router.rows, format::kTileRows) <= kMostTiles &&
         tokens * kRouterBlocks <= device.multiprocessors;
}

int choose_chunk_rows(const DeviceInfo& device, int tokens, int experts, int chosen) {
  if (device.kernel_set == KernelSet::kPortable) return kPortableTile.tokens;
  // Up to these means of an expert's rows, the smaller size is faster on an H100, though some experts need two chunks.
  constexpr int kSmallMean = 6;
  constexpr int kMediumMean = 48;
  const int mean = ceil_div(tokens * chosen, experts);
  if (tokens <= kSmallChunk || mean <= kSmallMean) return kSmallChunk;
  if (tokens <= kMediumChunk || mean <= kMediumMean) return kMediumChunk;
  return device.kernel_set == KernelSet::kHopper ? kLargeChunk : kMediumChunk;
}

std::size_t grouped_mailbox_floats(const DeviceInfo& device) {
  if (device.kernel_set == KernelSet::kPortable) return 0;
  return std::size_t{format::kTileRows} * 3 * kLargeChunk * device.multiprocessors;
}

StreamK single_token_schedule(const DeviceInfo& device, const PackedMatrix& matrix, const GroupedProblem& problem) {
  const int band_rows = grouped_tile(KernelSet::kHopper, matrix.codec, kSmallChunk).groups * format::kTileRows;
  const int bands = problem.shape.chosen * ceil_div(problem.expert_rows, band_rows);
  if (bands >= device.multiprocessors) return {};
  StreamK schedule =
      grouped::split_bands(bands, matrix.view().tiles_per_row, most_band_splits(kSmallChunk), device.multiprocessors);
  schedule.band_rows = band_rows, schedule.chunk_tokens = 1, schedule.chunks = 1;
  return schedule;
}

grouped::Work grouped::work_for(const PackedMatrix& matrix, const GroupedProblem& problem) {
  const int experts = problem.shape.experts;
  const TileView next = problem.next != nullptr ? problem.next->view() : TileView{};
  Work work{flat::work_for(matrix,
                           {.partials = problem.terms, .epilogue = problem.epilogue, .mailboxes = problem.mailboxes})};
  work.pitch = problem.expert_rows;
  work.routing = problem.routing;
  work.known_chunks = problem.shape.tokens == 1 ? problem.shape.chosen : 0;
  work.expert_tile_rows = work.matrix.tile_rows / experts;
  work.separates_splits = problem.separate_splits > 0;
  work.band_splits = work.separates_splits ? problem.separate_splits : most_band_splits(problem.shape.chunk_rows);
  work.shares_x = problem.shares_x;
  work.follows = problem.follows;
  work.next = next;
  work.next_expert_tiles = next.tile_rows / experts * next.tiles_per_row;
  return work;
}

}  // namespace halfweight::gpu
