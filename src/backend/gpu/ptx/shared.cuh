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

/// One row of all the banks.
inline constexpr int kBankBytes = 128;
inline constexpr int kBarrierBytes = 8;

__device__ inline void init_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0],%1;" ::"r"(barrier), "r"(arrivals) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _,[%0];" ::"r"(barrier) : "memory");
}

/// Arrives at the same barrier of any block of the cluster.
__device__ inline void arrive_in(int block, u32 barrier) {
  asm volatile(
      "{.reg .u32 b; mapa.shared::cluster.u32 b,%1,%0; mbarrier.arrive.shared::cluster.b64 _,[b];}" ::"r"(block),
      "r"(barrier)
      : "memory");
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

// Barriers for some of a block's threads, by number.

__device__ inline void sync_named(int barrier, int threads) {
  asm volatile("bar.sync %0,%1;" ::"r"(barrier), "r"(threads) : "memory");
}
__device__ inline bool any_of_named(int barrier, int threads, bool value) {
  u32 any = value ? 1 : 0;
  asm volatile("{.reg .pred p; setp.ne.u32 p,%0,0; bar.red.or.pred p,%1,%2,p; selp.u32 %0,1,0,p;}"
               : "+r"(any)
               : "r"(barrier), "r"(threads)
               : "memory");
  return any != 0;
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

/// The cache policy for data that is read once, and so should be the first to leave L2.
__device__ inline u64 read_once() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

/// Orders this thread's writes to shared memory before later bulk copies and `wgmma`s.
__device__ inline void fence_bulk_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// A bulk copy of data that is read once.
__device__ inline void stream_bulk(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0],[%1],%2,[%3],%4;" ::"r"(
          to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(read_once())
      : "memory");
}

/// The same to both blocks of a cluster of two, each of which counts the bytes on its own barrier.
__device__ inline void stream_bulk_to_pair(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint "
      "[%0],[%1],%2,[%3],%5,%4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(read_once()), "h"(std::uint16_t{3})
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

/// The same for data that is read once. `to` must not be a sum with a term that is the same for the whole warp: ptxas
/// 13.0 moves that into a uniform register, and then encodes an illegal instruction.
__device__ inline void stream_16(u32 to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0],[%1],16,%2,%3;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0), "l"(read_once())
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `Pending` of this thread's committed groups of `copy_16` are unfinished.
template <int Pending>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace halfweight::gpu
