// Rounds 16-bit values to e4m3 levels, as `format::Fp8Scale` does.
#pragma once

#include "backend/gpu/kernels/common/primitives.cuh"
#include "format/fp8_activations.h"

namespace halfweight::gpu {

__device__ inline float2 widen_pair(u32 pair, DType dtype) {
  return dtype == DType::kBFloat16 ? widen_pair<DType::kBFloat16>(pair) : widen_pair<DType::kFloat16>(pair);
}

#ifndef HALFWEIGHT_HIP
/// The levels of two pairs of values, in their order. `inverse` is that of their `Fp8Scale`.
template <DType T>
__device__ inline u32 quad_levels(u32 first, u32 second, float inverse) {
  const float2 low = widen_pair<T>(first);
  const float2 high = widen_pair<T>(second);
  u32 levels;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low,%2,%1; cvt.rn.satfinite.e4m3x2.f32 high,%4,%3;"
      "mov.b32 %0,{low,high};}"
      : "=r"(levels)
      : "f"(low.x * inverse), "f"(low.y * inverse), "f"(high.x * inverse), "f"(high.y * inverse));
  return levels;
}
#endif

}  // namespace halfweight::gpu
