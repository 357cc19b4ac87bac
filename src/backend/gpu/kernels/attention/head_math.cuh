// What happens to a head between the qkv GEMM and attention: its norm, RoPE, and the offset of keys in an FP8 cache.
#pragma once

#include "backend/gpu/kernels/attention/kv_cache.cuh"

namespace halfweight::gpu {

/// The third kind of vector, after `kKeyVector` and `kValueVector`.
inline constexpr int kQueryVector = 2;

/// The output of the qkv GEMM at which a head's vector of this kind starts.
__device__ inline int first_output(const HeadShape& shape, int kind, int head) {
  const int keys_at = pitch_of(shape.heads * shape.head_dim);
  return (kind == kQueryVector ? 0 : keys_at + (kind * pitch_of(shape.kv_heads * shape.head_dim))) +
         (head * shape.head_dim);
}

/// The weights of the norm that each query, or each key, takes by itself. Null if there is none.
__device__ inline const float* head_norm(const AttentionArguments& args, bool query) {
  if (args.norms_span_heads) return nullptr;
  return query ? args.query_norm : args.key_norm;
}

/// An RMSNorm's factor, from the sum of the squares of its `channels`.
__device__ inline float norm_scale(const AttentionArguments& args, bool query, float squares, int channels) {
  return rsqrtf(__fdividef(squares, static_cast<float>(channels)) + (query ? args.query_epsilon : args.key_epsilon));
}

/// If `norms_span_heads`, a kernel before attention leaves the `norm_scale` of each row's keys and queries here.
__device__ inline float* span_scale(const AttentionArguments& args, int row, bool query) {
  return args.scratch + (2 * row) + (query ? 1 : 0);
}

/// What a norm over all heads multiplies a channel of one head by.
__device__ inline float span_factor(const AttentionArguments& args, int row, bool query, int head, int channel) {
  const float* weights = query ? args.query_norm : args.key_norm;
  return load_result(span_scale(args, row, query)) * weights[(head * args.shape.head_dim) + channel];
}

/// Which of RoPE's pairs a channel is in. It must be below 2 * `rope_pairs`.
__device__ inline int rope_pair(const AttentionArguments& args, int channel) {
  if (args.rope_adjacent) return channel / 2;
  return channel < args.rope_pairs ? channel : channel - args.rope_pairs;
}

/// A channel after the weight of its `head_norm` and RoPE is `own * x[channel] + other * x[partner]`. Index 0 is for
/// keys, and 1 for queries.
struct Turn {
  int partner = 0;
  float own[2] = {};
  float other[2] = {};

  [[nodiscard]] __device__ float apply(bool query, float x, float partner_x) const {
    return ((query ? own[1] : own[0]) * x) + ((query ? other[1] : other[0]) * partner_x);
  }
};

/// The turns of `Count` consecutive channels at a position. Past the head size they give zeros.
template <int Count>
__device__ __forceinline__ void find_turns(const AttentionArguments& args, int first, int position, Turn* turns) {
  if (first >= args.shape.head_dim) return;
  float growth = 1;
  if (args.query_growth != 0) {
    const int periods = position / args.query_growth_period;
    growth += args.query_growth * __logf(static_cast<float>(1 + periods));
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const int channel = first + i;
    Turn& turn = turns[i];
    turn.partner = channel;
    float sine = 0;
    float cosine = 1;
    if (channel < 2 * args.rope_pairs) {
      const bool second = args.rope_adjacent ? channel % 2 == 1 : channel >= args.rope_pairs;
      const int distance = args.rope_adjacent ? 1 : args.rope_pairs;
      turn.partner = second ? channel - distance : channel + distance;
      sincosf(static_cast<float>(position) * args.rope_frequencies[rope_pair(args, channel)], &sine, &cosine);
      cosine *= args.rope_scale;
      sine *= second ? args.rope_scale : -args.rope_scale;
    }
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const float* norm = head_norm(args, query == 1);
      const float factor = query == 1 ? growth : 1;
      turn.own[query] = factor * (norm == nullptr ? cosine : cosine * norm[channel]);
      turn.other[query] = factor * (norm == nullptr ? sine : sine * norm[turn.partner]);
    }
  }
}

__device__ inline bool offsets_keys(const AttentionArguments& args) {
  return args.cache_type == CacheType::kFp8 && args.qkv.bias != nullptr &&
         format::offsets_keys(args.key_norm != nullptr, args.score_cap != 0, args.sinks != nullptr);
}

/// What is subtracted from a channel of a key, if `offsets_keys`.
__device__ inline float key_offset(const AttentionArguments& args, int kv_head, int channel) {
  const float frequency = channel < 2 * args.rope_pairs ? args.rope_frequencies[rope_pair(args, channel)] : 0;
  return format::key_offset(args.qkv.bias[first_output(args.shape, kKeyVector, kv_head) + channel], frequency,
                            args.rope_scale);
}

}  // namespace halfweight::gpu
