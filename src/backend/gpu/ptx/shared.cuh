// Shared memory by 32-bit address: loads, asynchronous copies into it, and the barriers that track them.
#pragma once

#include <cuda.h>

#include "backend/gpu/ptx/bits.cuh"

namespace halfweight::gpu {

__device__ inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <typename T>
__device__ inline T& shared_at(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

inline constexpr int kBarrierBytes = 8;

__device__ inline void init_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0],%1;" ::"r"(barrier), "r"(arrivals) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _,[%0];" ::"r"(barrier) : "memory");
}

/// Arrives, and makes the phase wait for this many more bytes of bulk copies.
__device__ inline void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _,[%0],%1;" ::"r"(barrier), "r"(bytes) : "memory");
}

/// Waits for the phase of this parity to end. On a fresh barrier, parity 1 counts as ended.
__device__ inline void await_phase(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p,[%0],%1; @!p bra L;}" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

/// Waits for every thread of the cluster. It orders `init_barrier`, and no other access to memory.
__device__ inline void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/// Stores a value in another block of the cluster, and counts its bytes on that block's barrier.
__device__ inline void post(int block, u32 to, float value, u32 barrier) {
  asm volatile(
      "{.reg .u32 to, barrier; mapa.shared::cluster.u32 to,%1,%0; mapa.shared::cluster.u32 barrier,%3,%0;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [to],%2,[barrier];}" ::"r"(block),
      "r"(to), "f"(value), "r"(barrier)
      : "memory");
}

/// A bulk copy of data that is read once, and so should be the first to leave L2.
__device__ inline void stream_bulk(u32 to, const void* from, u32 bytes, u32 barrier) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0],[%1],%2,[%3],%4;" ::"r"(
          to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

/// Copies the box of `map_boxes` that starts at a column, row and plane; what lies outside the tensor arrives as zeros.
__device__ inline void copy_box(u32 to, const CUtensorMap& map, int3 at, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0],[%1,{%2,%3,%4}],[%5];" ::"r"(
          to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier)
      : "memory");
}

__device__ inline void prefetch_map(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

/// Copies 16 bytes for this thread, or zeros if `valid` is false.
__device__ inline void copy_16(u32 to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0],[%1],16,%2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `Pending` of this thread's committed groups of `copy_16` are unfinished.
template <int Pending>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace halfweight::gpu
