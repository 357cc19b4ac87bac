#include "backend/gpu/kernels/experts/fused_experts.h"

namespace halfweight::gpu {
namespace {

/// A block fetches its activations in one trip to L2 for each 1024 channels. Wider experts also take so long that the
/// pause between two kernels hardly counts.
constexpr int kWidestFusedExpert = 3072;
/// With more rows than this for an expert on average, too many experts have a second chunk, and are decoded twice.
constexpr int kMostMeanRows = fused::kChunkRows / 2;
/// More tiles on their way from memory only lengthen the queues that the hand-overs between blocks wait in.
constexpr int kFusedFlightBytes = 48 * 1024;
/// A block's rings. With one token they are short, or the fastest blocks would take memory's time for the second GEMM
/// while all wait for the slowest to end the first.
constexpr int kFusedRingBytes = 128 * 1024;
constexpr int kSingleTokenRingBytes = 72 * 1024;

/// The most chunks that a block's tiles of a GEMM can belong to.
int most_block_chunks(const DeviceInfo& device, int chunks, int chunk_tiles) {
  const fused::Share share(chunks * chunk_tiles, device.multiprocessors * fused::kWorkers, 0);
  return 1 + ceil_div((fused::kWorkers * share.length) - 1, chunk_tiles);
}

}  // namespace

std::optional<fused::Layout> plan_fused_experts(const DeviceInfo& device, const RoutingShape& shape,
                                                const PackedMatrix& up, const PackedMatrix& down) {
  if (device.kernel_set != KernelSet::kHopper || shape.tokens > fused::kMaxTokens || shape.choices() > kInboxWords ||
      up.codec != down.codec || !fused::takes(up.codec) || down.columns > kWidestFusedExpert) {
    return std::nullopt;
  }
  if (shape.tokens > 2 * fused::kChunkRows && shape.choices() > kMostMeanRows * shape.experts) return std::nullopt;
  const TileView second = down.view();
  const int chunks =
      most_block_chunks(device, shape.choices(), second.tile_rows / shape.experts * second.tiles_per_row);
  if (chunks * fused::kChunkRows > format::kLanes) return std::nullopt;  // A lane stands for each of their rows.

  fused::Layout layout;
  const int token_bytes = shape.tokens * fused::input_row_bytes(up.view().tiles_per_row);
  const int activation_bytes =
      chunks * std::min(shape.tokens, fused::kChunkRows) * fused::input_row_bytes(second.tiles_per_row);
  layout.input_bytes = round_up(std::max(token_bytes, activation_bytes), kLineBytes);
  // A tile has the same place within a cache line as in memory.
  layout.stage_bytes =
      round_up(std::max(up.largest_tile, down.largest_tile) + kLineBytes - format::kTileAlignment, kLineBytes);
  const int available = device.shared_bytes - fused::kStaticBytes - format::kTileOverread - layout.input_bytes;
  const int round_bytes = fused::kWorkers * layout.stage_bytes;
  const int wanted = (shape.tokens == 1 ? kSingleTokenRingBytes : kFusedRingBytes) / round_bytes;
  layout.stages = std::min(available / round_bytes, std::clamp(wanted, 2, fused::kMaxStages));
  const int in_flight = ceil_div(kFusedFlightBytes, fused::kWorkers * up.mean_tile());
  layout.in_flight = std::min(layout.stages, shape.tokens == 1 ? in_flight : std::max(in_flight, 2));
  if (layout.stages < 2) return std::nullopt;
  return layout;
}

}  // namespace halfweight::gpu
