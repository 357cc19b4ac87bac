// Builds the heads of a decoded token in shared memory: adds the qkv GEMM's partial sums, and applies norms and RoPE.
#pragma once

#include "backend/gpu/kernels/attention/head_math.cuh"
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

inline constexpr int kFirstQueryVector = kQueryVector;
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

/// A block of `kHeadThreads` runs this. A thread takes the same two channels of several vectors, with `kQkvDepth`
/// partial sums of each in flight. The constructor belongs before `await_inputs`, and `build` after it.
template <DType T, int D, CacheType C, bool Persistent>
class HeadBuilder {
 public:
  /// If `cached_key` is set, the key and the value are written to a 16-bit cache there.
  __device__ __forceinline__ HeadBuilder(const AttentionArguments& args, HeadVectors<D>& vectors, const Team& team,
                                         int row, int position, Half* cached_key)
      : args_(args), vectors_(vectors), team_(team), row_(row), end_(kFirstQueryVector + team.heads) {
    if (channel() >= args.shape.head_dim) return;
    find_turns<2>(args, channel(), position, turns_);
    if (cached_key != nullptr) cached_ = cached_key + channel();
    if (C == CacheType::kFp8 && offsets_keys(args)) {
      key_offsets_ = {key_offset(args, team.kv_head, channel()), key_offset(args, team.kv_head, channel() + 1)};
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int vector = vector_of(i);
      const int start = first_output(args.shape, min(vector, kQueryVector), head_of(vector));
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
    float2 own[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) own[i] = reduction_[i];
    if (!Persistent && __builtin_expect(args_.norms_span_heads, 0)) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) apply_span_norm(vector_of(i), own[i]);
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (vector_of(i) >= end_) continue;
      *reinterpret_cast<float2*>(&vectors_.sums[vector_of(i)][channel()]) = own[i];
      if (normed) {
        vectors_.squares[vector_of(i)][channel() / 2 / kWarpSize] =
            warp_total((own[i].x * own[i].x) + (own[i].y * own[i].y));
      }
    }
    sync_heads();
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int vector = vector_of(i);
      if (vector >= kHeadVectors) continue;
      u32 pair = 0;
      if (vector < end_) pair = build_pair(vector, own[i]);
      *reinterpret_cast<u32*>(&vectors_.built[vector][channel()]) = pair;
      if (vector < kFirstQueryVector && cached_ != nullptr) {
        *reinterpret_cast<u32*>(row_at(cached_, vector * kPageTokens, pitch_of(args_.shape.head_dim))) = pair;
      }
    }
    sync_heads();
  }

 private:
  static constexpr int kVectorsAtOnce = 2 * kHeadThreads / D;
  static constexpr int kVectors = ceil_div(kHeadVectors, kVectorsAtOnce);

  static __device__ int vector_of(int i) { return (i * kVectorsAtOnce) + (static_cast<int>(threadIdx.x) / (D / 2)); }
  static __device__ int channel() { return static_cast<int>(threadIdx.x) % (D / 2) * 2; }
  __device__ int head_of(int vector) const {
    return vector >= kFirstQueryVector ? team_.first_head + vector - kFirstQueryVector : team_.kv_head;
  }

  __device__ __forceinline__ void apply_span_norm(int vector, float2& own) const {
    if (vector == kValueVector || vector >= end_ || channel() >= args_.shape.head_dim) return;
    own.x *= span_factor(args_, row_, vector != kKeyVector, head_of(vector), channel());
    own.y *= span_factor(args_, row_, vector != kKeyVector, head_of(vector), channel() + 1);
  }

  __device__ __forceinline__ u32 build_pair(int vector, float2 own) const {
    if (vector == kValueVector) return pack_halves(own.x, own.y, T);
    const bool query = vector >= kFirstQueryVector;
    float scale = 1;
    if (head_norm(args_, query) != nullptr) {
      float squares = 0;
#pragma unroll
      for (const float part : vectors_.squares[vector]) squares += part;
      scale = norm_scale(args_, query, squares, args_.shape.head_dim);
    }
    const auto turned = [&](const Turn& turn, float value, float offset) {
      const float result = scale * turn.apply(query, value, vectors_.sums[vector][turn.partner]);
      return C == CacheType::kFp8 && !query ? result - offset : result;
    };
    return pack_halves(turned(turns_[0], own.x, key_offsets_.x), turned(turns_[1], own.y, key_offsets_.y), T);
  }

  const AttentionArguments& args_;
  HeadVectors<D>& vectors_;
  Team team_;
  int row_;
  int end_;
  Turn turns_[2];
  float2 key_offsets_{};
  Half* cached_ = nullptr;
  Reduction<float2, kVectors, kQkvDepth<D>, Persistent> reduction_;
};

}  // namespace halfweight::gpu
