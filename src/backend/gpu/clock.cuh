#pragma once

#include "backend/gpu/lanes.cuh"

namespace halfweight::gpu {

/// Writes the GPU's clock in nanoseconds, unless `to` is null.
__device__ inline void stamp(u64* to) {
  if (to == nullptr) return;
#ifdef HALFWEIGHT_HIP
  *to = 10 * __builtin_amdgcn_s_memrealtime();  // It counts at 100 MHz.
#else
  u64 now;
  asm volatile("mov.u64 %0,%%globaltimer;" : "=l"(now)::"memory");
  *to = now;
#endif
}

}  // namespace halfweight::gpu
