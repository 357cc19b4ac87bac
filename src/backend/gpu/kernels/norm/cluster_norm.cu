// Hopper's norm: a cluster takes a token, and each thread four channels. With few tokens the cluster is wide, so that
// many SMs share the work of adding up the partial sums.
#include <algorithm>
#include <bit>

#include "backend/gpu/kernels/common/ptx/bulk.cuh"
#include "backend/gpu/kernels/norm/normalize.cuh"
#include "backend/gpu/kernels/sync/barrier.cuh"

namespace halfweight::gpu {
namespace {

constexpr int kMaxCluster = 8;
constexpr int kMaxThreads = kMaxHiddenSize / 4 / kMaxCluster;

/// One sum over the cluster, in shared memory. Every warp posts its part to every block, whose barrier counts them; a
/// cluster-wide barrier would cost a memory fence.
struct ClusterSum {
  float parts[kMaxCluster * kMaxThreads / kWarpSize];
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

__global__ void __launch_bounds__(kMaxThreads, 1) norm_in_cluster(const NormArguments args) {
  __shared__ ClusterSums sums;
  release_next_kernel();
  if (threadIdx.x < 2) sums.sums[threadIdx.x].prepare();
  const auto channel = static_cast<int>(4 * ((blockIdx.x * blockDim.x) + threadIdx.x));
  normalize<false>(args, static_cast<int>(blockIdx.y), channel, sums, [] {
    __syncwarp();
    meet_cluster();
    await_inputs();
  });
}

}  // namespace

template <>
void launch_norm<kKernelSet>(const NormArguments& args, int tokens, Stream stream) {
  const int threads = pitch_of(args.hidden_size) / 4;
  const int wanted = ceil_div(threads, tokens <= 32 ? 128 : 512);
  const int blocks = std::min(static_cast<int>(std::bit_ceil<unsigned>(wanted)), kMaxCluster);
  launch<norm_in_cluster>({.blocks = dim3(blocks, tokens),
                           .threads = round_up(ceil_div(threads, blocks), kWarpSize),
                           .cluster = static_cast<unsigned>(blocks)},
                          stream, args);
}

}  // namespace halfweight::gpu
