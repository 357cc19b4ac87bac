// From the qkv product to one token's finished heads: partial sums, bias, head norms and RoPE; k and v join the cache.
#pragma once

#include "backend/gpu/attention/attention.h"
#include "backend/gpu/linear/reduce.cuh"
#include "backend/gpu/ptx/bits.cuh"

namespace halfweight::gpu {

inline constexpr int kAttentionWarps = 4;
inline constexpr int kAttentionThreads = kAttentionWarps * kWarpSize;

struct Team {
  int kv_head;
  int first_head;
  int heads;
  /// One team of a group writes the cache.
  bool leads;

  __device__ Team(const HeadShape& shape, int index) : kv_head(index / shape.teams_per_group()) {
    const int within = index % shape.teams_per_group() * kTeamHeads;
    first_head = (kv_head * shape.group()) + within;
    heads = min(kTeamHeads, shape.group() - within);
    leads = within == 0;
  }
};

/// A KV head's part of a page.
__device__ inline Half* head_page(const AttentionArguments& args, int page, int kv_head) {
  return row_at(args.cache, (page * args.shape.kv_heads) + kv_head, args.shape.head_page_values());
}

/// Shared memory. The vectors are the key, the value, and then the team's queries.
template <int D>
struct HeadVectors {
  static constexpr int kFirstQuery = 2;
  static constexpr int kCount = kFirstQuery + kTeamHeads;
  /// Zero past the head size and the team's heads. The extra values spread the rows over the banks.
  alignas(16) Half finished[kCount][D + 8];
  alignas(16) float sums[kCount][D];
  float norms[2][D];
  /// The cosine and the sine of each pair of channels.
  float2 turns[D / 2];
};

/// A whole block runs this. The constructor belongs before `await_inputs`, and `finish` after it.
template <DType T, int D>
class HeadBuilder {
 public:
  __device__ __forceinline__ HeadBuilder(const AttentionArguments& args, HeadVectors<D>& vectors, const Team& team,
                                         int row, const TokenRow& token, bool with_key_value)
      : args_(args),
        vectors_(vectors),
        team_(team),
        row_(row),
        first_(with_key_value ? 0 : kFirstQuery),
        end_(kFirstQuery + team.heads) {
    const int dim = args.shape.head_dim;
    const auto thread = static_cast<int>(threadIdx.x);
    if (with_key_value && team.leads) {
      const int page = args.tables.pages[token.pages + (token.position / kPageTokens)];
      cached_ = head_page(args, page, team.kv_head) + (token.position % kPageTokens * pitch_of(dim));
    }
    auto* finished = reinterpret_cast<uint4*>(vectors.finished);
    for (unsigned i = thread; i < sizeof vectors.finished / sizeof(uint4); i += kAttentionThreads) finished[i] = {};
    for (int i = thread; i < dim; i += kAttentionThreads) {
      vectors.norms[0][i] = args.key_norm == nullptr ? 1 : args.key_norm[i];
      vectors.norms[1][i] = args.query_norm == nullptr ? 1 : args.query_norm[i];
    }
    if (thread < dim / 2) {
      float sine = 0;
      float cosine = 0;
      sincosf(static_cast<float>(token.position) * args.rope_frequencies[thread], &sine, &cosine);
      vectors.turns[thread] = {cosine * args.rope_scale, sine * args.rope_scale};
    }
    locate(first_);
  }

  /// Ends with a block barrier.
  __device__ __forceinline__ void finish() {
#pragma unroll 1
    for (int from = first_; from < end_; from += kRoundVectors) {
      if (from != first_) locate(from);
      reduction_.finish(args_.qkv);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const int vector = vector_of(from, i);
        if (vector < end_) *reinterpret_cast<float2*>(&vectors_.sums[vector][channel()]) = reduction_[i];
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int vector = first_ + warp_index(); vector < end_; vector += kAttentionWarps) finish_vector(vector);
    __syncthreads();
  }

 private:
  static constexpr int kFirstQuery = HeadVectors<D>::kFirstQuery;
  /// Pairs of channels that a thread sums at once: one round covers four 128-wide queries with their key and value.
  static constexpr int kPairs = 3;
  static constexpr int kRoundVectors = kPairs * 2 * kAttentionThreads / D;
  /// A 6144-row matrix on 132 SMs has up to seven partial sums.
  static constexpr int kDepth = 7;

  static __device__ int vector_of(int from, int i) {
    return from + (((i * kAttentionThreads) + static_cast<int>(threadIdx.x)) / (D / 2));
  }
  static __device__ int channel() { return static_cast<int>(threadIdx.x) % (D / 2) * 2; }

  __device__ __forceinline__ void locate(int from) {
    const HeadShape& shape = args_.shape;
    reduction_ = {};
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int vector = vector_of(from, i);
      const int start = vector >= kFirstQuery ? (team_.first_head + vector - kFirstQuery) * shape.head_dim
                                              : pitch_of(shape.heads * shape.head_dim) +
                                                    (vector * pitch_of(shape.kv_heads * shape.head_dim)) +
                                                    (team_.kv_head * shape.head_dim);
      if (vector < end_ && channel() < shape.head_dim) reduction_.locate(i, args_.qkv, row_, start + channel());
    }
  }

  __device__ __forceinline__ void finish_vector(int vector) {
    const int dim = args_.shape.head_dim;
    const float* sums = vectors_.sums[vector];
    const bool query = vector >= kFirstQuery;
    float scale = 1;
    if ((query ? args_.query_norm : args_.key_norm) != nullptr) {
      float squares = 0;
#pragma unroll
      for (int i = 0; i < D; i += kWarpSize) squares += sums[i + lane_index()] * sums[i + lane_index()];
      scale =
          rsqrtf((warp_total(squares) / static_cast<float>(dim)) + (query ? args_.query_epsilon : args_.key_epsilon));
    }
#pragma unroll
    for (int base = 0; base < D / 2; base += kWarpSize) {
      const int low = base + lane_index();
      const int high = low + (dim / 2);
      if (high >= dim) continue;
      u32 pair = pack_halves(sums[low], sums[high], T);
      if (vector != 1) {
        const float a = sums[low] * scale * vectors_.norms[query ? 1 : 0][low];
        const float b = sums[high] * scale * vectors_.norms[query ? 1 : 0][high];
        const float2 turn = vectors_.turns[low];
        pair = pack_halves((a * turn.x) - (b * turn.y), (b * turn.x) + (a * turn.y), T);
      }
      const auto store = [&](Half* to) { to[low] = pair & 0xFFFFU, to[high] = pair >> 16U; };
      store(vectors_.finished[vector]);
      if (!query && cached_ != nullptr) store(cached_ + (vector * kPageTokens * pitch_of(dim)));
    }
  }

  const AttentionArguments& args_;
  HeadVectors<D>& vectors_;
  Team team_;
  int row_;
  int first_;
  int end_;
  Half* cached_ = nullptr;
  Reduction<float2, kPairs, kDepth> reduction_;
};

}  // namespace halfweight::gpu
