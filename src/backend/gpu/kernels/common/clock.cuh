#pragma once

#include "backend/gpu/kernels/common/lanes.cuh"

namespace halfweight::gpu {

/// Writes the GPU's clock in nanoseconds, unless `to` is null.
__device__ inline void stamp(u64* to) {
  if (to == nullptr) return;
#if defined(__gfx900__) || defined(__gfx906__) || defined(__gfx908__) || defined(__gfx90a__)
  *to = 40 * wall_clock64();  // It counts at 25 MHz up to the MI200,
#elif defined(__HIP_DEVICE_COMPILE__)
  *to = 10 * wall_clock64();  // and at 100 MHz since.
#elif !defined(HALFWEIGHT_HIP)
  u64 now;
  asm volatile("mov.u64 %0,%%globaltimer;" : "=l"(now)::"memory");
  *to = now;
#endif
}

}  // namespace halfweight::gpu
