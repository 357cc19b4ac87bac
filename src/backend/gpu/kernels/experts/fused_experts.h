// For a step of a few tokens on Hopper, one kernel sorts the choices of experts and does both of a mixture's GEMMs. It
// follows `launch_norm_and_choose`. Weights then stream from memory without a pause between the GEMMs, and every SM has
// an equal part of each, which matters when a whole mixture takes some 15 us.
#pragma once

#include <optional>

#include "backend/gpu/kernels/experts/routing.h"

namespace halfweight::gpu {

namespace fused {

inline constexpr int kMaxTokens = 32;
/// A chunk has up to this many of an expert's choices, which is the N of one `mma`.
inline constexpr int kChunkRows = 8;
/// A block has this many workers. Each is a warpgroup that multiplies a stream of tiles by itself.
inline constexpr int kWorkers = 4;
inline constexpr int kMaxStages = 8;
/// The shared memory that the kernel declares statically is no more than this.
inline constexpr int kStaticBytes = 18 * 1024;

/// Three-layer tiles are too large for the rings.
constexpr bool takes(format::Codec codec) { return codec.mask != format::Mask::kThreeLayer; }

/// A worker's tiles in one GEMM, whose tiles are numbered as [chunk][row][column]. All shares have the same length,
/// except that the last ones are short or empty. So where a row is a few shares long, it is often one block's alone.
struct Share {
  int length;
  int first;
  int last;

  HALFWEIGHT_SHARED Share(int tiles, int workers, int worker)
      : length(static_cast<int>(ceil_div<unsigned>(tiles, workers))),
        first(worker * length < tiles ? worker * length : tiles),
        last(first + length < tiles ? first + length : tiles) {}
};

/// How a block divides its dynamic shared memory.
struct Layout {
  /// Holds the tokens during the first GEMM, and the activations of the block's chunks during the second.
  int input_bytes = 0;
  /// Each worker has a ring of this many stages, with room for one tile in each.
  int stages = 0;
  int stage_bytes = 0;
  /// The most tiles of a ring that are on their way from memory at once.
  int in_flight = 0;

  [[nodiscard]] std::size_t bytes() const {
    return input_bytes + (kWorkers * stages * stage_bytes) + format::kTileOverread;
  }
};

/// The distance between rows of a GEMM's input in shared memory. The extra 16 bytes put eight rows in different banks.
HALFWEIGHT_SHARED constexpr int input_row_bytes(int tiles_per_row) {
  return (tiles_per_row * format::kTileColumns * int{sizeof(Half)}) + 16;
}

/// The floats that `FusedExperts::mailboxes` needs: four for each thread of each worker, in each GEMM.
inline std::size_t mailbox_floats(const DeviceInfo& device) {
  return std::size_t{2} * device.multiprocessors * kWorkers * format::kTileRows * kChunkRows;
}

}  // namespace fused

struct FusedExperts {
  RoutingShape shape;
  fused::Layout layout;
  /// The stacks of experts, and for each the bias of the whole stack, or null.
  const PackedMatrix* up = nullptr;
  const PackedMatrix* down = nullptr;
  const float* up_bias = nullptr;
  const float* down_bias = nullptr;
  /// It has two inputs.
  Activation activation = Activation::kSwiGlu;
  /// [token][pitch].
  const Half* x = nullptr;
  /// [token][slot].
  const float* weights = nullptr;
  /// What the routing was given.
  Handover handover;
  /// [slot][token][pitch]: each expert's result times its weight.
  float* terms = nullptr;
  /// From `make_mailboxes`.
  float* mailboxes = nullptr;
};

/// Returns nothing if the kernel cannot take such a step, or if two grouped GEMMs are faster.
std::optional<fused::Layout> plan_fused_experts(const DeviceInfo& device, const RoutingShape& shape,
                                                const PackedMatrix& up, const PackedMatrix& down);

template <KernelSet>
void launch_fused_experts(const FusedExperts& problem, Stream stream);

}  // namespace halfweight::gpu
