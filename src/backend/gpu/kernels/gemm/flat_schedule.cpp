#include "backend/gpu/kernels/gemm/flat_gemm.h"

#include <algorithm>
#include <ranges>

#include "backend/gpu/kernels/gemm/wide_gemm.h"

namespace halfweight::gpu {
namespace {

constexpr int kShortSplit = 8;
constexpr int kShortestSplit = 4;

/// The splits that fill the GPU. Where the chunks do not divide the SMs well, the blocks take a few turns on them.
int count_splits(const DeviceInfo& device, int chunks) {
  constexpr int kMaxTurns = 4;
  const int blocks = device.multiprocessors * (device.kernel_set == KernelSet::kPortable ? kPortableBlocks : 1);
  int turns = 1;
  while (turns < kMaxTurns && turns * blocks % chunks > turns * blocks / 20) ++turns;
  return std::max(1, turns * blocks / chunks);
}

/// The schedule that keeps the most SMs busy.
StreamK schedule_evenly(const DeviceInfo& device, const MatrixShape& matrix, int tokens, FlatTile tile) {
  StreamK schedule{.band_rows = tile.groups * format::kTileRows, .chunk_tokens = tile.tokens};
  schedule.chunks = ceil_div(tokens, schedule.chunk_tokens);
  schedule.items_per_band = ceil_div(matrix.columns, format::kTileColumns);
  schedule.items = ceil_div(matrix.rows, schedule.band_rows) * schedule.items_per_band;
  schedule.splits = std::min(count_splits(device, schedule.chunks), schedule.items);
  // Splits that end where bands do write fewer partial sums, which can be worth a few idle SMs.
  const int length = ceil_div(schedule.items, schedule.splits);
  const bool aligned = schedule.items_per_band % length == 0 || length % schedule.items_per_band == 0;
  if (tile.tokens >= 32 && aligned && schedule.items % length == 0) schedule.splits = schedule.items / length;
  return schedule;
}

}  // namespace

bool has_gemv(const DeviceInfo& device, format::Codec codec) {
  return device.kernel_set == KernelSet::kHopper && kFlatTiles.front().suits(codec, KernelSet::kHopper);
}

FlatTile choose_tile(const DeviceInfo& device, const MatrixShape& matrix, int tokens, int least_tokens) {
  if (device.kernel_set == KernelSet::kPortable) return kPortableTile;
  if (device.kernel_set == KernelSet::kHopper && tokens > kFlatTiles.back().tokens) return kWideTile;
  const auto suits = [&](FlatTile tile) { return tile.suits(matrix.codec, device.kernel_set); };
  const auto find = [&](int chunks) {
    const int chunk = std::max(least_tokens, ceil_div(tokens, chunks));
    return *std::ranges::find_if(kFlatTiles, [&](FlatTile tile) { return tile.tokens >= chunk && suits(tile); });
  };
  const int widest = std::ranges::find_if(std::views::reverse(kFlatTiles), suits)->tokens;
  int chunks = ceil_div(tokens, widest);
  // A small matrix spends its time on partial sums. More chunks mean fewer splits, and so fewer partial sums.
  for (; find(chunks).tokens > 64 && count_splits(device, 2 * chunks) < count_splits(device, chunks); chunks *= 2) {
    const StreamK schedule = schedule_evenly(device, matrix, tokens, {.tokens = find(chunks).tokens, .groups = 2});
    if (schedule.items / schedule.splits >= std::min(kShortestSplit, schedule.items_per_band)) break;
  }
  FlatTile tile = find(chunks);
  if (tile.groups == 2 || !suits({.tokens = tile.tokens, .groups = 2})) return tile;
  // Half as many warpgroups write half the partial sums, which matters when a block has few items, but decode slower.
  const StreamK schedule = schedule_evenly(device, matrix, tokens, tile);
  const bool gains_from_four = has_small_tiles(matrix.codec) || matrix.codec.mask == format::Mask::kThreeLayer;
  if (!gains_from_four || schedule.items / schedule.splits < kShortSplit) tile.groups = 2;
  return tile;
}

StreamK schedule_flat(const DeviceInfo& device, const MatrixShape& matrix, int tokens, FlatTile tile) {
  return tile.is_wide ? schedule_wide(device, matrix, tokens) : schedule_evenly(device, matrix, tokens, tile);
}

bool fuses_epilogue(const StreamK& schedule) {
  // One SM collects a band's sums, so there should be few. With few tokens, a second kernel hides behind the next GEMM.
  return schedule.splits > 0 && 4 * schedule.items >= 3 * schedule.splits * schedule.items_per_band &&
         schedule.chunk_tokens >= 16;
}

flat::Work flat::work_for(const PackedMatrix& matrix, const FlatProblem& problem) {
  return {.matrix = matrix.view(),
          .schedule = problem.schedule,
          .epilogue = problem.epilogue,
          .partials = problem.partials,
          .mailboxes = problem.mailboxes,
          .pitch = pitch_of(matrix.rows),
          .tokens = problem.tokens};
}

}  // namespace halfweight::gpu
