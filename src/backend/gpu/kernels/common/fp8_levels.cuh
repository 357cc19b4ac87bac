// Rounds 16-bit values to e4m3 levels, as `format::Fp8Scale` does.
#pragma once

#include "backend/gpu/kernels/common/primitives.cuh"
#include "format/fp8_activations.h"

namespace halfweight::gpu {

__device__ inline float2 widen_pair(u32 pair, DType dtype) {
  return dtype == DType::kBFloat16 ? widen_pair<DType::kBFloat16>(pair) : widen_pair<DType::kFloat16>(pair);
}

#ifndef HALFWEIGHT_HIP
/// The levels of a pair of values, in the low half of the result. `inverse` is that of their `Fp8Scale`.
__device__ inline u32 pair_levels(u32 pair, float inverse, DType dtype) {
  const float2 values = widen_pair(pair, dtype);
  std::uint16_t levels;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0,%1,%2;" : "=h"(levels) : "f"(values.y * inverse), "f"(values.x * inverse));
  return levels;
}
#endif

}  // namespace halfweight::gpu
