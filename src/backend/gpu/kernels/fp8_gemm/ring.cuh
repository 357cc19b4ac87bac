// The FP8 kernel's shared memory and its ring of stages.
#pragma once

#include "backend/gpu/kernels/common/ptx/box_store.cuh"
#include "backend/gpu/kernels/common/ptx/operand.cuh"
#include "backend/gpu/kernels/fp8_gemm/fp8_gemm.h"
#include "backend/gpu/kernels/sync/barrier.cuh"

namespace halfweight::gpu::fp8 {

inline constexpr int kConsumerWarps = kBlockGroups * format::kStrips;
inline constexpr int kHopperSharedBytes = 227 * 1024;

struct Arguments : Problem {
  /// The epilogue's output, or the sums.
  CUtensorMap out;
  /// The operands of a `PlainProblem`.
  CUtensorMap plain_weights;
  CUtensorMap plain_x;
};

/// What the consumers need of a segment. The producer works it out, and passes it along with the segment's first item.
struct alignas(16) Assignment {
  /// 0 if there are no more segments.
  int items;
  int band;
  int first_token;
  /// Which of the partial sums it makes, unless the bands are whole.
  int partial;
};

/// What a warpgroup's epilogue applies to its totals.
struct Factors {
  Half token_scales[kChunkTokens.back()];
  float row_scales[format::kTileRows];
  float bias[format::kTileRows];
};

/// The shared memory in which a warpgroup lays out its output for bulk copies.
inline constexpr int kStagingBytes = 16 * 1024;

/// `HasRecords` makes room for the records of FP8 tiles. An int4 tile fits without that.
template <int Tokens, bool HasRecords>
struct Shared {
  static constexpr int kTokens = Tokens;
  static constexpr int kXBytes = Tokens * format::kTileColumns;
  static constexpr int kTileRoom = format::grouped_tile_bytes(
      format::LevelType::kFp8, {HasRecords ? format::GroupFields::kLowParts : format::GroupFields::kNone, 1});
  static constexpr int kStages = (kHopperSharedBytes - (kBlockGroups * (kStagingBytes + sizeof(Factors)))) /
                                 (kXBytes + (kBlockGroups * kTileRoom) + sizeof(Assignment) + (2 * kBarrierBytes));

  // The first three start at multiples of `kSwizzleGroupBytes`.
  std::uint8_t x[kStages][kXBytes];
  std::uint8_t staging[kBlockGroups][kStagingBytes];
  std::uint8_t tiles[kStages][kBlockGroups][kTileRoom];
  Factors factors[kBlockGroups];
  Assignment assignments[kStages];
  u64 full[kStages];
  u64 empty[kStages];
};

__device__ inline int block_rank() { return static_cast<int>(blockIdx.x % kClusterBlocks); }

/// The row of tiles that one of this block's warpgroups has in a band. It may lie past the matrix.
__device__ inline int tile_row_of(int band, int group) {
  return (((band * kClusterBlocks) + block_rank()) * kBlockGroups) + group;
}
/// A warpgroup past the matrix multiplies its last row of tiles again, and nobody reads the result.
__device__ inline int within_matrix(const Weights& weights, int tile_row) {
  return min(tile_row, (weights.rows - 1) / format::kTileRows);
}

/// A place in the ring.
template <typename S>
class Ring {
 public:
  __device__ explicit Ring(S& shared) : base_(shared_address(&shared)) {}

  __device__ u32 x() const { return base_ + offsetof(S, x) + (stage_ * S::kXBytes); }
  __device__ u32 tile(int group) const {
    return base_ + offsetof(S, tiles) + (((stage_ * kBlockGroups) + group) * S::kTileRoom);
  }
  __device__ Assignment& assignment() const {
    return shared_at<Assignment>(base_ + offsetof(S, assignments) + (stage_ * sizeof(Assignment)));
  }
  __device__ u32 full() const { return base_ + offsetof(S, full) + (stage_ * kBarrierBytes); }
  __device__ u32 empty() const { return base_ + offsetof(S, empty) + (stage_ * kBarrierBytes); }
  __device__ u32 parity() const { return parity_; }

  __device__ void advance() {
    if (++stage_ == S::kStages) stage_ = 0, parity_ ^= 1U;
  }

 private:
  u32 base_;
  u32 stage_ = 0;
  u32 parity_ = 0;
};

}  // namespace halfweight::gpu::fp8
