// Shared memory: predicated accesses, each thread's asynchronous copies into it, and numbered barriers.
#pragma once

#include "backend/gpu/kernels/common/ptx/bits.cuh"

namespace halfweight::gpu {

/// If `condition` is not 0, loads 16 bits and leaves zeros in their place. Predicated, where the compiler would branch.
__device__ inline u32 take_half_if(u32 address, u32 condition) {
  u32 value;
  asm volatile("{.reg .pred p; setp.ne.u32 p,%2,0; @p ld.shared.u16 %0,[%1]; @p st.shared.u16 [%1],0;}"
               : "=r"(value)
               : "r"(address), "r"(condition));
  return value;
}

__device__ inline void store_half_if(u32 address, u32 value, u32 condition) {
  asm volatile("{.reg .pred p; setp.ne.u32 p,%2,0; @p st.shared.u16 [%0],%1;}" ::"r"(address), "r"(value),
               "r"(condition));
}

// Accesses that do not race with each other, even where no barrier orders them.

__device__ inline void store_relaxed(u32 address, float value) {
  asm volatile("st.relaxed.cta.shared.f32 [%0],%1;" ::"r"(address), "f"(value) : "memory");
}
__device__ inline float2 load_relaxed(u32 address) {
  float2 pair;
  asm volatile("ld.relaxed.cta.shared.v2.f32 {%0,%1},[%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(address));
  return pair;
}

// Barriers for some of a block's threads, by number.

__device__ inline void sync_named(int barrier, int threads) {
  asm volatile("bar.sync %0,%1;" ::"r"(barrier), "r"(threads) : "memory");
}
/// Counts this warp towards the barrier, without waiting there.
__device__ inline void arrive_named(int barrier, int threads) {
  asm volatile("bar.arrive %0,%1;" ::"r"(barrier), "r"(threads) : "memory");
}
__device__ inline bool any_of_named(int barrier, int threads, bool value) {
  u32 any = value ? 1 : 0;
  asm volatile("{.reg .pred p; setp.ne.u32 p,%0,0; bar.red.or.pred p,%1,%2,p; selp.u32 %0,1,0,p;}"
               : "+r"(any)
               : "r"(barrier), "r"(threads)
               : "memory");
  return any != 0;
}

/// The cache policy for data that is read once, and so should be the first to leave L2.
__device__ inline u64 read_once() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

/// Orders this thread's accesses to shared memory before later bulk copies and `wgmma`s.
__device__ inline void fence_bulk_copies() {
  if constexpr (kKernelSet == KernelSet::kHopper) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Copies `bytes`, at most 16, for this thread, and fills the rest of the 16 with zeros.
__device__ inline void copy_16(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0],[%1],16,%2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

/// The same for data that is read once. `to` must not be a sum with a term that is the same for the whole warp: ptxas
/// 13.0 moves that into a uniform register, and then encodes an illegal instruction. Only Hopper, where tests would
/// catch that, has the cache policy.
__device__ inline void stream_16(u32 to, const void* from, int bytes) {
  if constexpr (kKernelSet == KernelSet::kHopper) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0],[%1],16,%2,%3;" ::"r"(to), "l"(from),
                 "r"(bytes), "l"(read_once())
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0],[%1],16,%2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
  }
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `Pending` of this thread's committed groups of `copy_16` are unfinished.
template <int Pending>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace halfweight::gpu
