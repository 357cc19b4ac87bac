// The instructions that code for all kernel sets is written in: as PTX, or as their equivalents in plain C++.
#pragma once

#ifdef HALFWEIGHT_PORTABLE
#include "backend/gpu/kernels/common/portable_instructions.cuh"
#else
#include "backend/gpu/kernels/common/ptx/bits.cuh"
#include "backend/gpu/kernels/common/ptx/mma.cuh"
#include "backend/gpu/kernels/common/ptx/shared.cuh"
#endif

namespace halfweight::gpu {

__device__ inline uint2 pack_halves(float4 values, DType dtype) {
  return {pack_halves(values.x, values.y, dtype), pack_halves(values.z, values.w, dtype)};
}

}  // namespace halfweight::gpu
