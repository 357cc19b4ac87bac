// A cluster takes a token, and each thread four channels. With few tokens the cluster is wide, so that many SMs share
// the partial sums. Every warp posts its sum of squares to every block of the cluster, whose barrier counts them; a
// cluster-wide barrier would cost a memory fence.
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

__device__ float4 embedding(const NormArguments& args, int token, int channel) {
  const TokenRow row = args.rows[token];
  const Token id = row.token == kLastDrawn ? __ldcg(args.last_drawn + row.slot) : row.token;
  const auto values =
      *reinterpret_cast<const ushort4*>(row_at(args.embeddings, id, pitch_of(args.hidden_size)) + channel);
  return {widen_half(values.x, args.dtype), widen_half(values.y, args.dtype), widen_half(values.z, args.dtype),
          widen_half(values.w, args.dtype)};
}

__global__ void __launch_bounds__(kMaxThreads, 1) norm(const NormArguments args) {
  __shared__ float squares[kMaxCluster * kMaxThreads / kWarpSize];
  __shared__ u64 barrier;
  release_next_kernel();
  const u32 warps = gridDim.x * blockDim.x / kWarpSize;
  const u32 posted = shared_address(&barrier);
  if (threadIdx.x == 0) {
    init_barrier(posted, 1);
    arrive_expecting(posted, warps * sizeof(float));
  }
  const int pitch = pitch_of(args.hidden_size);
  const auto thread = static_cast<int>((blockIdx.x * blockDim.x) + threadIdx.x);
  const int channel = 4 * thread;
  const bool active = channel < pitch;
  const int token = args.queries == nullptr ? static_cast<int>(blockIdx.y) : args.queries[blockIdx.y].row;
  auto* stream = reinterpret_cast<float4*>(row_at(args.stream, token, pitch) + channel);
  Reduction<float4, 1, kDepth> addend;
  if (active && args.addend.data != nullptr) addend.locate(0, args.addend, token, channel);
  const float4 weight =
      active && args.weight != nullptr ? reinterpret_cast<const float4*>(args.weight)[thread] : float4{};
  __syncwarp();
  meet_cluster();

  await_inputs();
  float4 value{};
  if (active) value = args.embeddings != nullptr ? embedding(args, token, channel) : __ldcg(stream);
  addend.finish(args.addend);
  value += addend[0];

  const float square =
      warp_total((value.x * value.x) + (value.y * value.y) + (value.z * value.z) + (value.w * value.w));
  if (gridDim.x == 1) {
    squares[thread / kWarpSize] = square;
    __syncthreads();
  } else {
    if (lane_index() < gridDim.x) post(lane_index(), shared_address(&squares[thread / kWarpSize]), square, posted);
    await_phase(posted, 0);
  }
  float total = 0;
#pragma unroll 1
  for (u32 i = lane_index(); i < warps; i += kWarpSize) total += squares[i];
  total = warp_total(total);
  // An overflowed sum would give a scale of zero, and hide the overflow from the logits.
  const float scale = isinf(total) ? total : rsqrtf((total / static_cast<float>(args.hidden_size)) + args.epsilon);

  if (!active) return;
  if (args.queries == nullptr) *stream = value;
  if (args.weight == nullptr) return;
  reinterpret_cast<uint2*>(row_at(args.out, blockIdx.y, pitch))[thread] = pack_halves(
      {value.x * scale * weight.x, value.y * scale * weight.y, value.z * scale * weight.z, value.w * scale * weight.w},
      args.dtype);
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
