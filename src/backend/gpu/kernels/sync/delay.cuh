// Makes random warps and blocks late at each hand-over, to show that no result depends on timing. Only a test's own
// copies of the kernels define HALFWEIGHT_INJECT_DELAYS. The library's kernels hold none of this code.
#pragma once

#include "backend/gpu/kernels/common/lanes.cuh"

namespace halfweight::gpu {

#ifdef HALFWEIGHT_INJECT_DELAYS
constexpr bool kInjectsDelays = true;
#else
constexpr bool kInjectsDelays = false;
#endif

/// The SM's cycles, modulo 2^32.
__device__ inline u32 sm_clock() {
  u32 cycles;
  asm volatile("mov.u32 %0,%%clock;" : "=r"(cycles));
  return cycles;
}

__device__ inline void inject_delay() {
  if constexpr (kInjectsDelays) {
    const auto mix = [](u32 a, u32 b) {
      constexpr u32 kGoldenRatio = 0x9E3779B9;
      const u32 mixed = (a + (b << 20U)) * kGoldenRatio;
      return (mixed ^ (mixed >> 15U)) * kGoldenRatio;
    };
    const u32 now = sm_clock();
    const u32 block = (blockIdx.y * gridDim.x) + blockIdx.x;
    // The more leading zeros a warp draws, the longer it sleeps: 1 us once in 16 times, 16 us once in 4,096, and once
    // in 65,536 for 256 us, in which the other warps could run several layers.
    const u32 zeros = __clz(static_cast<int>(mix(now, (block * kWarpSize) + (threadIdx.x / kWarpSize))));
    const u32 warp_ns = zeros >= 16 ? 256'000 : (zeros >= 12 ? 16'000 : (zeros >= 4 ? 1'000 : 0));
    // At any time one block in 64 is slow in all its warps, for 2^17 cycles.
    const u32 block_ns = mix(now >> 17U, block) >> 26U == 0 ? 4'000 : 0;
    __nanosleep(warp_ns + block_ns);
  }
}

}  // namespace halfweight::gpu
