#pragma once

#include "backend/gpu/ptx/bits.cuh"

namespace halfweight::gpu {

/// Writes the GPU's clock in nanoseconds, unless `to` is null.
__device__ inline void stamp(u64* to) {
  if (to == nullptr) return;
  u64 now;
  asm volatile("mov.u64 %0,%%globaltimer;" : "=l"(now)::"memory");
  *to = now;
}

}  // namespace halfweight::gpu
