// Chooses how an FP8 GEMM is cut into chunks and splits, by a model of its time on an H100.
#include <algorithm>
#include <limits>

#include "backend/gpu/kernels/fp8_gemm/fp8_gemm.h"

namespace halfweight::gpu::fp8 {
namespace {

/// In cycles of an SM. It leaves out what all schedules share, such as reading the weights from memory.
double estimate(const StreamK& schedule, int clusters, int tokens, bool has_epilogue) {
  const double chunk = schedule.chunk_tokens;
  const int pieces = schedule.splits * schedule.chunks;
  const int length = ceil_div(schedule.items, schedule.splits);
  const int bands = schedule.bands();
  // Shared memory is the limit, at 128 bytes a cycle. Each tile crosses it twice, and x three times.
  const double item = 256 + (3 * chunk);
  const double segments = schedule.splits % bands == 0 ? 1 : 1 + ceil_div(length - 1, schedule.items_per_band);
  const double segment_end = 600 + (8 * chunk);
  double cycles = ceil_div(pieces, clusters) * ((length * item) + (segments * segment_end));
  if (has_whole_bands(schedule)) return cycles;

  // Partial sums cross L2 twice, and an epilogue takes a kernel of its own.
  const double terms = schedule.splits % bands == 0 ? schedule.splits : schedule.splits + bands;
  constexpr double kSumsPerCycle = 8;
  cycles += (terms - (has_epilogue ? 0 : bands)) * kBandRows * tokens / (kSumsPerCycle * clusters);
  return has_epilogue ? cycles + 3000 : cycles;
}

StreamK fastest(const DeviceInfo& device, const Weights& weights, int tokens, bool has_epilogue, bool may_split) {
  tokens = round_up(tokens, kTokenMultiple);
  const int clusters = device.multiprocessors / kClusterBlocks;
  const int bands = ceil_div(weights.rows, kBandRows);
  StreamK trial{.band_rows = kBandRows,
                .items_per_band = ceil_div(weights.columns, format::kTileColumns),
                .sum_type = DType::kBFloat16};
  trial.items = bands * trial.items_per_band;
  StreamK best;
  double least = std::numeric_limits<double>::infinity();
  for (const int chunk_tokens : kChunkTokens) {
    if (chunk_tokens > kMostGroupedTokens && weights.has_group_scales()) break;
    trial.chunk_tokens = chunk_tokens;
    trial.chunks = ceil_div(tokens, chunk_tokens);
    // Whole bands; splits that fill the GPU in one turn; and those of them that end where bands do.
    const int filling = std::min(clusters / trial.chunks, trial.items);
    for (const int splits : {bands, filling / bands * bands, filling}) {
      if (splits == 0 || (splits != bands && !may_split)) continue;
      trial.splits = splits;
      const double cycles = estimate(trial, clusters, tokens, has_epilogue);
      if (cycles < least) least = cycles, best = trial;
    }
  }
  return best;
}

}  // namespace

StreamK schedule(const DeviceInfo& device, const Weights& weights, int tokens, bool has_epilogue) {
  return fastest(device, weights, tokens, has_epilogue, true);
}

StreamK schedule(const DeviceInfo& device, const PlainProblem& problem) {
  // An item has as many bytes, and takes as long, as one of twice as many FP8 columns.
  return fastest(device, {.rows = problem.rows, .columns = 2 * problem.columns}, problem.tokens, true, false);
}

}  // namespace halfweight::gpu::fp8
