// Barriers in shared memory, which count arrivals and copies in phases.
#pragma once

#include "backend/gpu/kernels/common/ptx/shared.cuh"
#include "backend/gpu/kernels/sync/deadline.cuh"

namespace halfweight::gpu {

inline constexpr int kBarrierBytes = 8;

__device__ inline void init_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0],%1;" ::"r"(barrier), "r"(arrivals) : "memory");
  if constexpr (kKernelSet == KernelSet::kHopper) asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// Every thread of a block of at least `Warps` warps calls it, before a block barrier. `arrivals(i)` is the count of
/// barrier i. The warps share the work: Hopper would take one warp's lanes in turn, at about 45 ns each.
template <int Warps, typename Arrivals>
__device__ __forceinline__ void init_barriers(u64* barriers, int count, const Arrivals& arrivals) {
  const int warp = warp_index();
  if (lane_index() != 0 || warp >= Warps) return;
#pragma unroll
  for (int first = 0; first < count; first += Warps) {
    if (first + warp < count) init_barrier(shared_address(barriers + first + warp), arrivals(first + warp));
  }
}

__device__ inline void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _,[%0];" ::"r"(barrier) : "memory");
}

/// Arrives later, once this thread's `copy_16`s so far have ended.
__device__ inline void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/// Whether the phase of this parity has ended. On a fresh barrier, parity 1 counts as ended.
__device__ inline bool has_phase_ended(u32 barrier, u32 parity) {
  u32 ended;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p,[%1],%2; selp.u32 %0,1,0,p;}"
               : "=r"(ended)
               : "r"(barrier), "r"(parity)
               : "memory");
  return ended != 0;
}

/// The same, after a short wait if the phase has not ended. On Hopper, a warp that `Sleeps` leaves more issue slots to
/// those at work, but wakes later.
template <bool Sleeps>
__device__ inline bool try_await_phase(u32 barrier, u32 parity) {
  u32 ended;
  if constexpr (kKernelSet == KernelSet::kHopper && Sleeps) {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p,[%1],%2,1000000; selp.u32 %0,1,0,p;}"
                 : "=r"(ended)
                 : "r"(barrier), "r"(parity)
                 : "memory");
  } else if constexpr (kKernelSet == KernelSet::kHopper) {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p,[%1],%2; selp.u32 %0,1,0,p;}"
                 : "=r"(ended)
                 : "r"(barrier), "r"(parity)
                 : "memory");
  } else {
    ended = has_phase_ended(barrier, parity) ? 1 : 0;
    if (ended == 0) __nanosleep(32);
  }
  return ended != 0;
}

template <bool Sleeps = false>
__device__ inline void await_phase(u32 barrier, u32 parity) {
  for (Deadline deadline; !try_await_phase<Sleeps>(barrier, parity);) deadline.check();
}

/// `await_phase` for a warp that another warp of its block watches, by waiting for its progress under a `Deadline`. A
/// trap ends the whole kernel, so that bounds this wait too. It is for the tensor cores' loops: ptxas moves a bare loop
/// like these out of their way, but not one with a deadline.
template <bool Sleeps = false>
__device__ inline void await_phase_watched(u32 barrier, u32 parity) {
  inject_delay();
  if constexpr (kKernelSet == KernelSet::kHopper && Sleeps) {
    asm volatile(
        "{.reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p,[%0],%1,1000000; @!p bra L;}" ::"r"(barrier),
        "r"(parity)
        : "memory");
  } else if constexpr (kKernelSet == KernelSet::kHopper) {
    asm volatile("{.reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p,[%0],%1; @!p bra L;}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
  } else {
    while (!has_phase_ended(barrier, parity)) __nanosleep(32);
  }
}

}  // namespace halfweight::gpu
