// Makes and reads the levels of the FP8 cache, whose rounding format/fp8_cache.h defines.
#pragma once

#include "backend/gpu/kernels/common/primitives.cuh"
#include "format/fp8_cache.h"

namespace halfweight::gpu {

/// `Lanes` neighboring lanes hold a key or a value as pairs of 16-bit channels. This replaces each pair by its two
/// levels, and returns the scale. All lanes of the warp call it.
template <int Lanes, int Pairs>
__device__ __forceinline__ format::CacheScale to_levels(u32* pairs, DType dtype) {
  constexpr u32 kMagnitude = 0x7FFF;
  const auto larger = [](u32 a, u32 b) { return a > b ? a : b; };
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < Pairs; ++i)
    largest = larger(largest, larger(pairs[i] & kMagnitude, (pairs[i] >> 16U) & kMagnitude));
  const auto scale = format::CacheScale::of(widen_half(combine_lanes<1, Lanes>(largest, larger), dtype));
#pragma unroll
  for (int i = 0; i < Pairs; ++i) {
    const u32 pair = pairs[i];
    pairs[i] =
        scale.encode(widen_half(pair & 0xFFFFU, dtype)) | (u32{scale.encode(widen_half(pair >> 16U, dtype))} << 8U);
  }
  return scale;
}

#ifndef HALFWEIGHT_PORTABLE
// A level's bits, moved to the bottom of a 16-bit float's exponent and the top of its mantissa, are the level times
// 2^-120 in bfloat16, and times 2^-8 in float16, subnormals included. One multiplication undoes that and applies the
// scale, exactly. No byte becomes a NaN this way, so a row that was never written is harmless if its scale's code is 0.

/// The multipliers for two scales, whose codes are the bytes `Low` and `High` of `codes`.
template <DType T, int Low, int High>
__device__ inline u32 level_multipliers(u32 codes) {
  const u32 spread = permute(codes, 0, 0x4040 + Low + (High << 8U));
  if constexpr (T == DType::kBFloat16) return (spread << 7U) + (0x10001 * (120U << 7U));
  // The exponent is the code less 127 - 15 - 8, which is the code plus 24 in five bits.
  return ((spread << 10U) + (0x10001 * (24U << 10U))) & 0x7C007C00U;
}

/// The bytes `Low` and `High` of `levels`, as a pair of 16-bit values.
template <DType T, int Low, int High>
__device__ inline u32 widen_levels(u32 levels, u32 multipliers) {
  // A selector with its top bit set gives eight copies of the byte's sign.
  const u32 extended = permute(levels, 0, 0x8080 + (0x11 * Low) + (0x1100 * High));
  const u32 placed = T == DType::kBFloat16 ? multiply_add(extended, 1U << 4U, 0) & 0x87F087F0U
                                           : multiply_add(extended, 1U << 7U, 0) & 0xBF80BF80U;
  return fma_pair<T>(placed, multipliers, 0);
}

/// Eight levels of one vector, in their order.
template <DType T>
__device__ inline uint4 widen_eight(u32 low, u32 high, u32 multipliers) {
  return {widen_levels<T, 0, 1>(low, multipliers), widen_levels<T, 2, 3>(low, multipliers),
          widen_levels<T, 0, 1>(high, multipliers), widen_levels<T, 2, 3>(high, multipliers)};
}
#endif

}  // namespace halfweight::gpu
