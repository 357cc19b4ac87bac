// Hopper's norm: a cluster takes a token, and each thread four channels. With few tokens the cluster is wide, so that
// many SMs share the work of adding up the partial sums.
#include <algorithm>
#include <bit>

#include "backend/gpu/kernels/norm/cluster_sums.cuh"
#include "backend/gpu/kernels/norm/normalize.cuh"

namespace halfweight::gpu {
namespace {

// With so few registers, two narrow blocks fit on an SM beside the flat GEMM, which would otherwise start late there.
__global__ void __maxnreg__(72) norm_in_cluster(const NormArguments args) {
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
