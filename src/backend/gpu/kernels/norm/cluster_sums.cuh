// The sums that a norm takes over the blocks of a cluster.
#pragma once

#include "backend/gpu/kernels/common/ptx/bulk.cuh"
#include "backend/gpu/kernels/norm/norm.h"
#include "backend/gpu/kernels/sync/barrier.cuh"

namespace halfweight::gpu {

inline constexpr int kMaxCluster = 8;
inline constexpr int kMaxNormThreads = kMaxHiddenSize / 4 / kMaxCluster;

/// One sum over the cluster, in shared memory. Every warp posts its part to every block, whose barrier counts them; a
/// cluster-wide barrier would cost a memory fence.
struct ClusterSum {
  float parts[kMaxCluster * kMaxNormThreads / kWarpSize];
  u64 posted;

  static __device__ u32 warps() { return gridDim.x * blockDim.x / kWarpSize; }

  /// One thread calls it, before `meet_cluster`.
  __device__ void prepare() {
    init_barrier(shared_address(&posted), 1);
    arrive_expecting(shared_address(&posted), warps() * sizeof(float));
  }

  __device__ float total(float part) {
    float& slot = parts[((blockIdx.x * blockDim.x) + threadIdx.x) / kWarpSize];
    if (gridDim.x == 1) {
      slot = part;
      __syncthreads();
    } else {
      if (lane_index() < gridDim.x) post(lane_index(), shared_address(&slot), part, shared_address(&posted));
      await_phase(shared_address(&posted), 0);
    }
    float sum = 0;
#pragma unroll 1
    for (u32 i = lane_index(); i < warps(); i += kWarpSize) sum += parts[i];
    return warp_total(sum);
  }
};

struct ClusterSums {
  ClusterSum sums[2];

  __device__ float total(int which, float part) { return sums[which].total(part); }
};

}  // namespace halfweight::gpu
