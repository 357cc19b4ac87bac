#include "backend/gpu/kernels/experts/grouped_gemm.h"

namespace halfweight::gpu {

bool can_norm_and_choose(const DeviceInfo& device, const MatrixShape& router, int tokens) {
  const int columns = ceil_div(router.columns, kRouterBlocks * format::kTileColumns);
  return device.kernel_set == KernelSet::kHopper && router.codec == kRouterCodec && columns <= kMaxRouterColumns &&
         columns * ceil_div(router.rows, format::kTileRows) <= kMaxRouterTiles &&
         tokens * kRouterBlocks <= 2 * device.multiprocessors;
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
  int most = 0;
  format::for_each_codec([&]<format::Codec C>() {
    for (const int rows : {kSmallChunk, kMediumChunk, kLargeChunk}) {
      most = std::max(most, grouped_tile(device.kernel_set, C, rows).groups * rows);
    }
  });
  return std::size_t{format::kTileRows} * most * device.multiprocessors;
}

grouped::Work grouped::work_for(const PackedMatrix& matrix, const GroupedProblem& problem) {
  Work work{flat::work_for(matrix,
                           {.partials = problem.terms, .epilogue = problem.epilogue, .mailboxes = problem.mailboxes})};
  work.pitch = problem.expert_rows;
  work.routing = problem.routing;
  work.known_chunks = problem.shape.tokens == 1 ? problem.shape.chosen : 0;
  work.expert_tile_rows = work.matrix.tile_rows / problem.shape.experts;
  work.shares_x = problem.shares_x;
  work.follows = problem.follows;
  work.tokens = problem.shape.tokens;
  work.ungathered = problem.ungathered;
  work.x_pitch = pitch_of(matrix.columns);
  return work;
}

}  // namespace halfweight::gpu
