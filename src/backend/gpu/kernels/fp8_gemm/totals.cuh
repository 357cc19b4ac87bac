// The totals of a consumer warp of the FP8 kernel.
//
// The tensor cores' accumulators are too short for a whole row (see `chunk_wgmma`). So they take only a few items at a
// time, and are then added to totals in other registers. Sum i of a lane belongs to row lane / 4 + i / 2 % 2 * 8 of the
// strip, and to token i / 4 * 8 + lane % 4 * 2 + i % 2.
#pragma once

#include "backend/gpu/kernels/common/primitives.cuh"

namespace halfweight::gpu::fp8 {

/// The widest chunks leave registers only for totals in bfloat16. Their roundings have no bias, unlike the tensor
/// cores' truncations, and each is a sixteenth of an operand's.
template <int Tokens>
class RoundedTotals {
 public:
  __device__ __forceinline__ void add(const float (&sums)[Tokens / 2]) {
    constexpr u32 kOnes = 0x3F803F80;
#pragma unroll
    for (int i = 0; i < Tokens / 4; ++i) {
      pairs_[i] = fma_pair<kType>(pack_halves(sums[2 * i], sums[(2 * i) + 1], kType), kOnes, pairs_[i]);
    }
  }

  /// Totals 2 i and 2 i + 1.
  __device__ float2 pair(int i) const { return widen_pair<kType>(pairs_[i]); }

 private:
  static constexpr DType kType = DType::kBFloat16;
  u32 pairs_[Tokens / 4] = {};
};

/// With groups, every item is added by itself, which would be too many roundings for bfloat16.
template <int Tokens>
class ScaledTotals {
 public:
  /// `scales` are those of the lane's two rows.
  __device__ __forceinline__ void add(const float (&sums)[Tokens / 2], float2 scales) {
#pragma unroll
    for (int i = 0; i < Tokens / 4; ++i) {
      const float scale = i % 2 == 0 ? scales.x : scales.y;
      pairs_[i] = {fmaf(sums[2 * i], scale, pairs_[i].x), fmaf(sums[(2 * i) + 1], scale, pairs_[i].y)};
    }
  }

  __device__ float2 pair(int i) const { return pairs_[i]; }

 private:
  float2 pairs_[Tokens / 4] = {};
};

}  // namespace halfweight::gpu::fp8
