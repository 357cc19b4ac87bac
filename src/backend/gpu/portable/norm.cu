// A block takes a token.
#define HALFWEIGHT_PORTABLE

#include "backend/gpu/ops/norm.cuh"

#include "backend/gpu/kernels.h"

namespace halfweight::gpu {
namespace {

constexpr int kMaxThreads = kWarpSize * kWarpSize;

struct BlockSums {
  float parts[2][kWarpSize];

  __device__ float total(int which, float part) {
    if (lane_index() == 0) parts[which][threadIdx.x / kWarpSize] = part;
    __syncthreads();
    return warp_total(lane_index() < blockDim.x / kWarpSize ? parts[which][lane_index()] : 0);
  }
};

template <int Quads>
__global__ void __launch_bounds__(kMaxThreads) norm_in_block(const NormArguments args) {
  __shared__ BlockSums sums;
  normalize<false, Quads>(args, static_cast<int>(blockIdx.x), 4 * static_cast<int>(threadIdx.x), sums, [] {});
}

template <int Quads>
void launch_with(const NormArguments& args, int tokens, cudaStream_t stream) {
  const int threads = round_up(ceil_div(pitch_of(args.hidden_size), 4 * Quads), kWarpSize);
  if constexpr (4 * Quads * kMaxThreads < kMaxHiddenSize) {
    if (threads > kMaxThreads) return launch_with<2 * Quads>(args, tokens, stream);
  }
  launch<norm_in_block<Quads>>({.blocks = dim3(tokens), .threads = threads}, stream, args);
}

}  // namespace

template <>
void Kernels<kTarget>::norm(const NormArguments& args, int tokens, cudaStream_t stream) {
  launch_with<1>(args, tokens, stream);
}

}  // namespace halfweight::gpu
