// Bounds every loop in which a thread waits for another, so that a fault ends in an error and not in a hang.
#pragma once

#include "backend/gpu/kernels/sync/delay.cuh"

namespace halfweight::gpu {

/// Each wait has one. When it runs out, the kernel traps, and `check` in runtime/cuda.h explains that on the host.
///
/// It counts the ticks of the SM's clock that the waiting thread sees go by, and not the time since the wait began. A
/// pause of any length, for another process's time slice or at a breakpoint, thus counts as one tick at most.
class Deadline {
 public:
  __device__ Deadline() { inject_delay(); }

  /// Call it each time round the loop.
  __device__ __forceinline__ void check() {
    // The lowest bit of the count follows the clock's bit, so one register holds both the count and the last tick seen.
    ticks_ += ((sm_clock() >> kTickBit) ^ ticks_) & 1U;
    // `brkpt` is the same machine instruction as `trap`. But ptxas takes `trap` for a way out of the loops around it,
    // after which warps may not meet again, and then spills registers.
    asm volatile("{.reg .pred p; setp.gt.u32 p,%0,%1; @p brkpt;}" ::"r"(ticks_), "n"(kMostTicks));
  }

 private:
  /// A tick is 2^24 cycles, about 10 ms.
  static constexpr int kTickBit = 24;
  /// About 20 s. A sound wait is for a part of one kernel, and takes milliseconds at most, so this leaves room for a
  /// tool that slows kernels a thousand times. Tests get about half a second.
  static constexpr u32 kMostTicks = kInjectsDelays ? 64 : 2048;

  u32 ticks_ = 0;
};

}  // namespace halfweight::gpu
