// A cluster takes a token, and each thread four channels. With few tokens the cluster is wide, so that many SMs share
// the partial sums.
#include <algorithm>
#include <bit>

#include "backend/gpu/linear/reduce.cuh"
#include "backend/gpu/ops/ops.h"
#include "backend/gpu/ptx/shared.cuh"

namespace halfweight::gpu {
namespace {

constexpr int kMaxCluster = 8;
constexpr int kMaxThreads = kMaxHiddenSize / 4 / kMaxCluster;
// A 4096-row matrix on 132 SMs has up to ten partial sums.
constexpr int kDepth = 10;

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

  __device__ float total(float4 values) {
    const float part = warp_total(values.x + values.y + values.z + values.w);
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

__device__ float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ float4 splat(float value) { return {value, value, value, value}; }

__device__ float4 table_row(const NormArguments& args, const Half* table, int row, int channel) {
  const auto values = *reinterpret_cast<const ushort4*>(row_at(table, row, pitch_of(args.hidden_size)) + channel);
  return {widen_half(values.x, args.dtype), widen_half(values.y, args.dtype), widen_half(values.z, args.dtype),
          widen_half(values.w, args.dtype)};
}

__device__ float4 embed(const NormArguments& args, int token, int channel) {
  const TokenRow row = args.rows[token];
  float4 value{};
  if (args.embeddings != nullptr) value += table_row(args, args.embeddings, token_id(row, args.last_drawn), channel);
  if (args.positions != nullptr) value += table_row(args, args.positions, row.position, channel);
  return value;
}

__global__ void __launch_bounds__(kMaxThreads, 1) norm(const NormArguments args) {
  __shared__ ClusterSum values;
  __shared__ ClusterSum squares;
  release_next_kernel();
  if (threadIdx.x == 0) values.prepare(), squares.prepare();
  const int pitch = pitch_of(args.hidden_size);
  const auto channel = static_cast<int>(4 * ((blockIdx.x * blockDim.x) + threadIdx.x));
  const bool active = channel < pitch;
  const int token = args.queries == nullptr ? static_cast<int>(blockIdx.y) : args.queries[blockIdx.y].row;
  auto* stream = reinterpret_cast<float4*>(row_at(args.stream, token, pitch) + channel);
  Reduction<float4, 1, kDepth> addend;
  if (active && args.addend.data != nullptr) addend.locate(0, args.addend, token, channel);
  const auto own = [&](const float* vector) {
    return active && vector != nullptr ? *reinterpret_cast<const float4*>(vector + channel) : float4{};
  };
  const float4 weight = own(args.weight);
  const float4 bias = own(args.bias);
  const float share = 1 / static_cast<float>(args.hidden_size);
  __syncwarp();
  meet_cluster();

  await_inputs();
  float4 value{};
  if (active) value = args.rows != nullptr ? embed(args, token, channel) : __ldcg(stream);
  addend.finish(args.addend);
  value += addend[0];

  float4 normed = value;
  if (args.bias != nullptr) {
    const float mean = values.total(value) * share;
    const auto shift = [&](int i) { return channel + i < args.hidden_size ? -mean : 0; };
    normed += {shift(0), shift(1), shift(2), shift(3)};
  }
  if (args.weight != nullptr) {
    const float total = squares.total(normed * normed);
    // An overflowed sum would give a scale of zero, and hide the overflow from the logits.
    normed = normed * splat(isinf(total) ? total : rsqrtf((total * share) + args.epsilon)) * weight;
    normed += bias;
  }
  if (!active) return;
  if (args.queries == nullptr) *stream = args.replaces_stream ? normed : value;
  if (args.out == nullptr) return;
  *reinterpret_cast<uint2*>(row_at(args.out, blockIdx.y, pitch) + channel) = pack_halves(normed, args.dtype);
}

}  // namespace

void launch_norm(const NormArguments& args, int tokens, cudaStream_t stream) {
  const int threads = pitch_of(args.hidden_size) / 4;
  const int wanted = ceil_div(threads, tokens <= 32 ? 128 : 512);
  const int blocks = std::min(static_cast<int>(std::bit_ceil<unsigned>(wanted)), kMaxCluster);
  launch<norm>({.blocks = dim3(blocks, tokens),
                .threads = round_up(ceil_div(threads, blocks), kWarpSize),
                .cluster = static_cast<unsigned>(blocks)},
               stream, args);
}

}  // namespace halfweight::gpu
