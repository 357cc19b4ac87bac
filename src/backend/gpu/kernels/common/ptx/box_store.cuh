// Hopper's way from accumulators to global memory: transposing stores into shared memory, and bulk copies out of it.
#pragma once

#include "backend/gpu/kernels/common/ptx/bulk.cuh"

namespace halfweight::gpu {

/// `stream_bulk` for data that other blocks will read too. The second form copies to both blocks of a cluster of two.
__device__ inline void fetch_bulk(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0],[%1],%2,[%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}
__device__ inline void fetch_bulk_to_pair(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0],[%1],%2,[%3],%4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "h"(std::uint16_t{3})
      : "memory");
}

/// Brings data into L2.
__device__ inline void prefetch_bulk(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0],%1;" ::"l"(from), "r"(bytes));
}

/// Stores four 8 x 8 matrices. Lane i gives the shared address to which column i % 8 of matrix i / 8 goes.
__device__ inline void store_matrices_transposed(u32 to, const u32* matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0],{%1,%2,%3,%4};" ::"r"(to), "r"(matrices[0]),
               "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

/// The reverse of `copy_box`. What lies outside the tensor is left out.
__device__ inline void store_box(const CUtensorMap& map, int3 at, u32 from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0,{%1,%2,%3}],[%4];" ::"l"(&map), "r"(at.x),
               "r"(at.y), "r"(at.z), "r"(from)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/// Waits until this thread's `store_box`es have read their shared memory.
__device__ inline void await_box_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

}  // namespace halfweight::gpu
