// Hopper's bulk copies and clusters.
#pragma once

#include <cuda.h>

#include "backend/gpu/kernels/common/ptx/shared.cuh"

namespace halfweight::gpu {

/// Is true in one lane of a warp whose lanes all call it. The compiler then knows that only one lane issues a copy, and
/// builds no loop over the lanes around it.
__device__ inline bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p,0xFFFFFFFF; selp.u32 %0,1,0,p;}" : "=r"(elected));
  return elected != 0;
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

/// A bulk copy of data that is read once.
__device__ inline void stream_bulk(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0],[%1],%2,[%3],%4;" ::"r"(
          to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(read_once())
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

/// The same to both blocks of a cluster of two, each of which counts the bytes on its own barrier.
__device__ inline void copy_box_to_pair(u32 to, const CUtensorMap& map, int3 at, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0],[%1,{%2,%3,%4}],[%5],%6;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "h"(std::uint16_t{3})
      : "memory");
}

__device__ inline void prefetch_map(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

}  // namespace halfweight::gpu
