// Builds one token's heads from the qkv GEMM: adds the partial sums and bias, applies norms and RoPE, caches k and v.
#pragma once

#include "backend/gpu/kernels/attention/kv_cache.cuh"
#include "backend/gpu/kernels/gemm/reduce.cuh"

namespace halfweight::gpu {

inline constexpr int kHeadWarps = 4;
inline constexpr int kHeadThreads = kHeadWarps * kWarpSize;

/// The number of the barrier at which the block's first `kHeadThreads` meet.
inline constexpr int kHeadBarrier = 1;
__device__ inline void sync_heads() { sync_named(kHeadBarrier, kHeadThreads); }

struct Team {
  int kv_head;
  int first_head;
  int heads;
  /// Whether this is the one team of its KV head that writes the cache.
  bool leads;

  __device__ Team(const HeadShape& shape, int index) : kv_head(index / shape.teams_per_group()) {
    const int within = index % shape.teams_per_group() * kTeamHeads;
    first_head = (kv_head * shape.group()) + within;
    heads = min(kTeamHeads, shape.group() - within);
    leads = within == 0;
  }
};

__device__ inline int first_visible(const AttentionArguments& args, const TokenRow& token) {
  return args.window > 0 ? max(0, token.position + 1 - args.window) : 0;
}

inline constexpr int kKeyVector = 0;
inline constexpr int kValueVector = 1;
inline constexpr int kFirstQueryVector = 2;
inline constexpr int kHeadVectors = kFirstQueryVector + kTeamHeads;

/// A team's key, value and queries, in shared memory.
template <int D>
struct HeadVectors {
  /// They are zero past the head size and the team's heads. The extra values spread the rows over the banks.
  alignas(kBankBytes) Half built[kHeadVectors][D + 8];
  alignas(16) float sums[kHeadVectors][D];
  /// For the head norms: the sum of squares of each warp's part of a vector.
  float squares[kHeadVectors][D / 2 / kWarpSize];
};

/// The head norms' weights and RoPE at one position, for a thread's two channels.
template <int D>
class Rotation {
 public:
  /// A channel after the norm's weight and RoPE is `own * x[channel] + other * x[partner]`; index 0 is the key's.
  struct Turn {
    int partner = 0;
    float own[2] = {};
    float other[2] = {};
  };

  Turn turns[2];

  static __device__ int channel() { return static_cast<int>(threadIdx.x) % (D / 2) * 2; }

  __device__ __forceinline__ Rotation(const AttentionArguments& args, int position) {
    if (channel() >= args.shape.head_dim) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) turns[i] = turn(args, channel() + i, position);
  }

 private:
  static __device__ __forceinline__ Turn turn(const AttentionArguments& args, int channel, int position) {
    const int pairs = args.rope_pairs;
    Turn result{.partner = channel};
    float sine = 0;
    float cosine = 1;
    if (channel < 2 * pairs) {
      const bool second = args.rope_adjacent ? channel % 2 == 1 : channel >= pairs;
      const int distance = args.rope_adjacent ? 1 : pairs;
      result.partner = second ? channel - distance : channel + distance;
      const int pair = args.rope_adjacent ? channel / 2 : min(channel, result.partner);
      sincosf(static_cast<float>(position) * args.rope_frequencies[pair], &sine, &cosine);
      cosine *= args.rope_scale;
      sine *= second ? args.rope_scale : -args.rope_scale;
    }
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const float* norm = query == 1 ? args.query_norm : args.key_norm;
      result.own[query] = norm == nullptr ? cosine : cosine * norm[channel];
      result.other[query] = norm == nullptr ? sine : sine * norm[result.partner];
    }
    return result;
  }
};

// A 6144-row matrix on 132 SMs has up to seven partial sums.
template <int D>
constexpr int kQkvDepth = D <= 128 ? 7 : 4;

/// A block of `kHeadThreads` runs this. A thread takes the same two channels of several vectors, with `Depth` partial
/// sums of each in flight. The constructor belongs before `await_inputs`, and `build` after it.
template <DType T, int D, int Depth, bool Persistent = false>
class HeadBuilder {
 public:
  /// If `cached_key` is set, the key and the value are written there.
  __device__ __forceinline__ HeadBuilder(const AttentionArguments& args, HeadVectors<D>& vectors, const Team& team,
                                         int row, int position, KvCache::Element* cached_key)
      : args_(args), vectors_(vectors), end_(kFirstQueryVector + team.heads), rotation_(args, position) {
    const HeadShape& shape = args.shape;
    if (channel() >= shape.head_dim) return;
    if (cached_key != nullptr) cached_ = cached_key + channel();
    const int keys_at = pitch_of(shape.heads * shape.head_dim) + (team.kv_head * shape.head_dim);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int vector = vector_of(i);
      const int start = vector >= kFirstQueryVector ? (team.first_head + vector - kFirstQueryVector) * shape.head_dim
                                                    : keys_at + (vector * pitch_of(shape.kv_heads * shape.head_dim));
      if (vector < end_) reduction_.locate(i, args.qkv, row, start + channel());
    }
  }

  /// Ends with a block barrier.
  __device__ __forceinline__ void build() {
    constexpr int kHalfTeamVectors = ceil_div(kFirstQueryVector + (kTeamHeads / 2), kVectorsAtOnce);
    if (end_ <= kHalfTeamVectors * kVectorsAtOnce) {
      reduction_.template add_up<kHalfTeamVectors>(args_.qkv);
    } else {
      reduction_.add_up(args_.qkv);
    }
    sync_warp();
    const bool normed = args_.query_norm != nullptr || args_.key_norm != nullptr;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (vector_of(i) >= end_) continue;
      const float2 own = reduction_[i];
      *reinterpret_cast<float2*>(&vectors_.sums[vector_of(i)][channel()]) = own;
      if (normed) {
        vectors_.squares[vector_of(i)][channel() / 2 / kWarpSize] = warp_total((own.x * own.x) + (own.y * own.y));
      }
    }
    sync_heads();
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int vector = vector_of(i);
      if (vector >= kHeadVectors) continue;
      u32 pair = 0;
      if (vector < end_) pair = build_pair(vector, reduction_[i]);
      *reinterpret_cast<u32*>(&vectors_.built[vector][channel()]) = pair;
      if (vector < kFirstQueryVector && cached_ != nullptr) KvCache(args_).store_pair(cached_, vector, pair);
    }
    sync_heads();
  }

 private:
  static constexpr int kVectorsAtOnce = 2 * kHeadThreads / D;
  static constexpr int kVectors = ceil_div(kHeadVectors, kVectorsAtOnce);

  static __device__ int vector_of(int i) { return (i * kVectorsAtOnce) + (static_cast<int>(threadIdx.x) / (D / 2)); }
  static __device__ int channel() { return Rotation<D>::channel(); }

  __device__ __forceinline__ u32 build_pair(int vector, float2 own) const {
    if (vector == kValueVector) return pack_halves(own.x, own.y, T);
    const bool query = vector >= kFirstQueryVector;
    float scale = 1;
    if ((query ? args_.query_norm : args_.key_norm) != nullptr) {
      float squares = 0;
#pragma unroll
      for (const float part : vectors_.squares[vector]) squares += part;
      scale = rsqrtf(__fdividef(squares, static_cast<float>(args_.shape.head_dim)) +
                     (query ? args_.query_epsilon : args_.key_epsilon));
    }
    const auto turned = [&](const auto& turn, float value) {
      return scale * (((query ? turn.own[1] : turn.own[0]) * value) +
                      ((query ? turn.other[1] : turn.other[0]) * vectors_.sums[vector][turn.partner]));
    };
    return pack_halves(turned(rotation_.turns[0], own.x), turned(rotation_.turns[1], own.y), T);
  }

  const AttentionArguments& args_;
  HeadVectors<D>& vectors_;
  int end_;
  Rotation<D> rotation_;
  KvCache::Element* cached_ = nullptr;
  Reduction<float2, kVectors, Depth, Persistent> reduction_;
};

}  // namespace halfweight::gpu
