#include <algorithm>
#include <numeric>

#include "backend/gpu/kernels/gemm/wide_gemm.h"

namespace halfweight::gpu {
namespace {

int clusters_of(const DeviceInfo& device) { return std::max(1, device.multiprocessors / kWideBlocks); }

/// The cycles that a cluster takes for an item: on its tensor cores, or else in its decoders.
double item_cycles(format::Codec codec, int width) {
  const double multiplying = (codec.mask == format::Mask::kTwoFour ? 6.0 : 8.0) * width;
  const bool decodes_slowly = is_bitmap(codec) || codec.mask == format::Mask::kThreeLayer;
  return std::max(multiplying, decodes_slowly ? 1750.0 : 1300.0);
}

/// Estimates the cycles of a GEMM and of adding up its partial sums. The constants are roughly those of an H100.
double estimate(const DeviceInfo& device, const MatrixShape& matrix, const StreamK& schedule) {
  constexpr double kStartCycles = 7000;
  // For each token of a chunk: what a cluster takes to write a band's sums, and the whole GPU to read them.
  constexpr double kWriteCycles = 16;
  constexpr double kReadCycles = 0.25;
  constexpr double kMemoryBytesPerCycle = 1600;
  // Memory's traffic costs this share of its time even where arithmetic hides it, since both draw power.
  constexpr double kHiddenShare = 0.15;
  constexpr double kCachedBytes = 16 << 20;
  constexpr double kUncachedBytes = 40 << 20;

  const int width = schedule.chunk_tokens;
  const double turns = ceil_div(schedule.splits * schedule.chunks, clusters_of(device));
  const double items = turns * ceil_div(schedule.items, schedule.splits);
  // Splits that are at the same column of their bands share their reads of x, and so do not mind if it outgrows L2.
  const int in_step = std::gcd(schedule.splits, schedule.bands());
  const double sums = schedule.splits + schedule.bands() - in_step;
  const double item_input =
      static_cast<double>(sizeof(Half)) * chunks_at_once(device, schedule) * width * format::kTileColumns;
  const double missed =
      std::clamp(((item_input * schedule.items_per_band) - kCachedBytes) / (kUncachedBytes - kCachedBytes), 0.0, 1.0);
  const double item_weights = schedule.band_rows * format::kTileColumns * traits_of(matrix.codec.values).bits /
                              (matrix.codec.mask == format::Mask::kDense ? 8.0 : 14.0);
  const double memory = schedule.splits * (item_weights + (missed * item_input / in_step)) / kMemoryBytesPerCycle;
  const double arithmetic = item_cycles(matrix.codec, width);
  const double sum_tokens = sums * width * (schedule.sum_type == DType::kAuto ? 2 : 1);
  return (items * (std::max(arithmetic, memory) + (kHiddenShare * std::min(arithmetic, memory)))) +
         (turns * (kStartCycles + (kWriteCycles * sum_tokens / schedule.splits))) +
         (kReadCycles * sum_tokens * schedule.chunks);
}

}  // namespace

int chunks_at_once(const DeviceInfo& device, const StreamK& schedule) {
  return std::clamp(clusters_of(device) / schedule.splits, 1, schedule.chunks);
}

StreamK schedule_wide(const DeviceInfo& device, const MatrixShape& matrix, int tokens) {
  // With more chunks at once, their x would not stay in L2.
  constexpr int kUsualBatch = 8;
  const int clusters = clusters_of(device);
  // Narrower chunks would write fewer partial sums, but decoding the weights more often always cost more.
  const int width = round_up(ceil_div(tokens, ceil_div(tokens, kWideTile.tokens)), kWideStep);
  StreamK schedule{.band_rows = kWideTile.groups * format::kTileRows,
                   .chunk_tokens = std::max(width, kWideLeastTokens),
                   .items_per_band = ceil_div(matrix.columns, format::kTileColumns),
                   .splits = 1,
                   // A partial sum could overflow float16 where the whole sum does not.
                   .sum_type = matrix.dtype == DType::kBFloat16 ? DType::kBFloat16 : DType::kAuto,
                   .is_wide = true};
  schedule.chunks = ceil_div(tokens, schedule.chunk_tokens);
  schedule.items = ceil_div(matrix.rows, schedule.band_rows) * schedule.items_per_band;
  const int chunks = schedule.chunks;
  const int bands = schedule.bands();
  StreamK best = schedule;
  for (const int most : {clusters / chunks, 2 * clusters / chunks, clusters / std::min(chunks, kUsualBatch)}) {
    // Fewer splits can end where bands do, or keep in step.
    for (const int splits : {most, most >= bands ? most / bands * bands : most / 4 * 4}) {
      schedule.splits = std::clamp(splits, 1, schedule.items);
      if (estimate(device, matrix, schedule) < estimate(device, matrix, best)) best = schedule;
    }
  }
  return best;
}

}  // namespace halfweight::gpu
