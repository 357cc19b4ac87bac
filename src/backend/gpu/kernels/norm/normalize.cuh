// Brings a thread's channels of one token's residual up to date, and normalizes them.
//
// The residual has no flag and no fence. Within the persistent kernel, each of its values must therefore belong to one
// thread, the only one that reads or writes it: every norm has to give the same token and channels to the same thread.
// The head's norm takes its tokens from the samples, so a persistent step's samples must be its rows, in order.
#pragma once

#include "backend/gpu/kernels/gemm/reduce.cuh"
#include "backend/gpu/kernels/norm/norm.h"

namespace halfweight::gpu {

// A 4096-row matrix on 132 SMs has up to ten partial sums.
inline constexpr int kAddendDepth = 10;

__device__ inline float4 splat(float value) { return {value, value, value, value}; }

__device__ inline float4 table_row(const NormArguments& args, const Half* table, int row, int channel) {
  const auto values = *reinterpret_cast<const ushort4*>(row_at(table, row, pitch_of(args.hidden_size)) + channel);
  return {widen_half(values.x, args.dtype), widen_half(values.y, args.dtype), widen_half(values.z, args.dtype),
          widen_half(values.w, args.dtype)};
}

__device__ inline float4 embed(const NormArguments& args, int token, int channel) {
  const TokenRow row = args.rows[token];
  float4 value{};
  if (args.embeddings != nullptr) {
    value = table_row(args, args.embeddings, token_id(row, args.last_drawn), channel) * splat(args.embedding_scale);
  }
  if (args.positions != nullptr) value += table_row(args, args.positions, row.position, channel);
  return value;
}

__device__ inline float channel_share(const NormArguments& args) { return 1 / static_cast<float>(args.hidden_size); }

/// An overflowed sum would give a scale of zero, and hide the overflow from the logits.
__device__ inline float norm_scale(float mean_square, float epsilon) {
  return isinf(mean_square) ? mean_square : rsqrtf(mean_square + epsilon);
}

/// The `sums` of `normalize` where one block has the token. They belong in shared memory.
struct BlockSums {
  float parts[2][kWarpSize];

  __device__ float total(int which, float part) {
    if (lane_index() == 0) parts[which][threadIdx.x / kWarpSize] = part;
    __syncthreads();
    return warp_total(lane_index() < blockDim.x / kWarpSize ? parts[which][lane_index()] : 0);
  }
};

/// A thread takes `Quads` groups of four channels, a block's width apart. `await` waits for the addend's GEMM.
/// `sums.total(which, part)` adds up one part from each warp that has the token; `which` is 1 for the values'
/// squares, and 0 for the sum that precedes that one: of a LayerNorm's values, or of the addend's squares.
/// The persistent kernel's `sums` may defer the scale, and then only `post` the squares.
template <bool Persistent, int Quads = 1, int Depth = kAddendDepth, typename Sums, typename Await>
__device__ __forceinline__ void normalize(const NormArguments& args, int row, int first_channel, Sums& sums,
                                          const Await& await, uint2* kept = nullptr) {
  const int pitch = pitch_of(args.hidden_size);
  const auto for_each_quad = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < Quads; ++i) {
      const int channel = first_channel + (4 * i * static_cast<int>(blockDim.x));
      if (channel < pitch) visit(i, channel);
    }
  };
  const int token = args.samples == nullptr ? row : args.samples[row].row;
  const auto residual = [&](int channel) {
    return reinterpret_cast<float4*>(row_at(args.residual, token, pitch) + channel);
  };
  Reduction<float4, Quads, Depth / Quads, Persistent> addend;
  float4 weight[Quads] = {};
  float4 bias[Quads] = {};
  const auto load_factors = [&](int i, int channel) {
    if (args.weight != nullptr) weight[i] = *reinterpret_cast<const float4*>(args.weight + channel);
    if (args.bias != nullptr) bias[i] = *reinterpret_cast<const float4*>(args.bias + channel);
  };
  constexpr bool kHasSpareRegisters = Quads == 1 && kKernelSet == KernelSet::kHopper;
  float4 addend_weight[Quads] = {};
  const auto load_addend_weight = [&](int i, int channel) {
    if (args.addend_weight != nullptr)
      addend_weight[i] = *reinterpret_cast<const float4*>(args.addend_weight + channel);
  };
  for_each_quad([&](int i, int channel) {
    if (args.addend.data != nullptr) addend.locate(i, args.addend, token, channel);
    if (Quads == 1) load_factors(i, channel);  // With several quads, no registers are free for that yet.
    if (kHasSpareRegisters) load_addend_weight(i, channel);
  });
  const float share = channel_share(args);

  if constexpr (!Persistent) await();
  float4 value[Quads] = {};
  for_each_quad([&](int i, int channel) {
    value[i] = args.rows != nullptr ? embed(args, token, channel) : load_result(residual(channel));
  });
  if constexpr (Persistent) await();  // There the residual is this thread's own.
  addend.add_up(args.addend);
  sync_warp();
  float4 normed[Quads];
  const auto part = [&](bool squared) {
    float4 terms{};
#pragma unroll
    for (const float4& quad : normed) terms += squared ? quad * quad : quad;
    return warp_total(terms.x + terms.y + terms.z + terms.w);
  };
#pragma unroll
  for (int i = 0; i < Quads; ++i) normed[i] = addend[i];
  if (args.addend_weight != nullptr) {
    const float4 scale = splat(norm_scale(sums.total(0, part(true)) * share, args.addend_epsilon));
    for_each_quad([&](int i, int channel) {
      if (!kHasSpareRegisters) load_addend_weight(i, channel);
      normed[i] = normed[i] * scale * addend_weight[i];
    });
  }
#pragma unroll
  for (int i = 0; i < Quads; ++i) value[i] += normed[i], normed[i] = value[i];

  const auto out = [&](int channel) { return reinterpret_cast<uint2*>(row_at(args.out, row, pitch) + channel); };
  if constexpr (Persistent) {
    if (sums.defers_scale) {  // The next GEMM is waiting, so x goes first.
      for_each_quad([&](int i, int channel) {
        send(out(channel), pack_halves(value[i] * weight[i], DType::kBFloat16));
        if (args.samples == nullptr) *residual(channel) = value[i];
      });
      return sums.post(1, part(true));
    }
  }
  if (args.bias != nullptr) {
    const float mean = sums.total(0, part(false)) * share;
    for_each_quad([&](int i, int channel) {
      const auto shift = [&](int j) { return channel + j < args.hidden_size ? -mean : 0; };
      normed[i] += float4{shift(0), shift(1), shift(2), shift(3)};
    });
  }
  if (args.weight != nullptr) {
    if (Quads > 1) for_each_quad(load_factors);
    const float4 scale = splat(norm_scale(sums.total(1, part(true)) * share, args.epsilon));
#pragma unroll
    for (int i = 0; i < Quads; ++i) normed[i] = normed[i] * scale * weight[i], normed[i] += bias[i];
  }
  for_each_quad([&](int i, int channel) {
    if (args.samples == nullptr) *residual(channel) = args.replaces_residual ? normed[i] : value[i];
    if (args.out == nullptr) return;
    if constexpr (Persistent) {
      send(out(channel), pack_halves(normed[i], args.dtype));
    } else {
      *out(channel) = pack_halves(normed[i], args.dtype);
      if (kept != nullptr) *kept = pack_halves(normed[i], args.dtype);
    }
  });
}

}  // namespace halfweight::gpu
