// One warp's attention of a team's queries over its share of a request's pages.
//
// Both GEMMs are transposed, scores = K Q^T and out = V^T P^T, so that the queries are the tensor core's narrow
// side. A lane holds queries 2 * (lane % 4) and the next: their scores for keys lane / 4 and lane / 4 + 8 of a page,
// and their outputs for channels lane / 4 and lane / 4 + 8 of each 16.
//
// FP8 levels are loaded as if each two were one 16-bit value, and widened in registers. That gives a lane other
// channels of each 16: of a key, four consecutive ones, so the queries are held to match; and of an output, channels
// 2 * (lane / 4) and the next.
#pragma once

#include "backend/gpu/kernels/attention/heads.cuh"
#include "backend/gpu/kernels/attention/softmax.cuh"
#include "backend/gpu/kernels/common/ptx/mma.cuh"
#include "backend/gpu/kernels/common/ptx/shared.cuh"

namespace halfweight::gpu {

/// A warp's ring in shared memory, from a multiple of `kBankBytes`. A stage is 16 key rows and 16 value rows. With an
/// FP8 cache, the codes of the stages' scales follow the last stage.
template <int D, CacheType C = CacheType::kHalf>
struct PageRing {
  static constexpr bool kFp8 = C == CacheType::kFp8;
  static constexpr int kStages = (D <= 128 ? 2 : 1) * (kFp8 ? 2 : 1);
  static constexpr int kRowPieces = D / KvCache<C>::kPieceChannels;
  static constexpr int kRowBytes = kRowPieces * 16;
  static constexpr int kValuesAt = kPageTokens * kRowBytes;
  static constexpr int kStageBytes = 2 * kValuesAt;
  static constexpr int kScalesAt = kStages * kStageBytes;
  static constexpr int kBytes = kScalesAt + (kFp8 ? kBankBytes : 0);

  /// The pieces of a row are swizzled, which spreads the same piece of eight rows over the banks.
  static __device__ int swizzle(int row) { return kRowBytes < kBankBytes ? row / 2 % 4 : row; }
  /// The exclusive-or comes last for the sake of `stream_16`.
  static __device__ u32 piece_at(u32 stage, int row, int piece) {
    return (stage + (row * kRowBytes) + (piece / 8 * kBankBytes)) ^ ((piece ^ swizzle(row)) % 8 * 16);
  }
  /// From a piece's address to that of the same piece `rows` further on. Adding the rows must not carry.
  static __device__ u32 in_row(u32 piece, int rows) { return (piece ^ (swizzle(rows) % 8 * 16)) + (rows * kRowBytes); }
  /// From the address of a row's piece 0 or 1 to that of the same piece in a later slice of two pieces.
  static __device__ u32 in_slice(u32 piece, int slice) {
    return (piece ^ (slice * 32 % kBankBytes)) + (slice * 32 / kBankBytes * kBankBytes);
  }
};

/// If `Plain`, the layer has no soft cap.
template <DType T, int D, CacheType C, bool Plain>
struct RunningAttention {
  using Ring = PageRing<D, C>;
  static constexpr int kSlices = D / 16;

  /// The tensor core's B operand: channels 2 * (lane % 4) and the next of each eight, of query lane / 4.
  u32 queries[2 * kSlices];
  float out[kSlices][4] = {};
  float shift[2] = {kNoScore, kNoScore};
  /// The total weight of the keys that this lane has seen.
  float weight[2] = {};
  float scale;
  float cap;
  float headroom = 0;

  __device__ __forceinline__ RunningAttention(const AttentionArguments& args, const HeadVectors<D>& vectors)
      : scale(score_scale(args.scale_dim)), cap(args.score_cap) {
    const auto* query = reinterpret_cast<const u32*>(vectors.built[kFirstQueryVector + (lane_index() / 4)]);
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      queries[i] = query[Ring::kFp8 ? (i / 2 * 8) + (lane_index() % 4 * 2) + (i % 2) : (4 * i) + (lane_index() % 4)];
    }
  }

  /// Lane i gives the shared address of piece i / 16 of key i % 16. `scales` is that of an FP8 stage's codes.
  __device__ __forceinline__ void score(u32 key, float (&scores)[4], u32 scales = 0) const {
    float halves[2][4] = {};  // Two sums, so that an instruction need not wait for the one before it.
    const auto multiply = [&](int slice, const Fragment& keys) {
      mma<T>(halves[slice % 2], keys, queries[2 * slice], queries[(2 * slice) + 1]);
    };
    if constexpr (Ring::kFp8) {
      const u32 low = level_multipliers<T, 0, 0>(shared_at<std::uint8_t>(scales + (lane_index() / 4)));
      const u32 high = level_multipliers<T, 0, 0>(shared_at<std::uint8_t>(scales + (lane_index() / 4) + 8));
      Fragment levels;
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (slice % 2 == 0) load_matrices(levels, Ring::in_slice(key, slice / 2));
        const u32* words = levels + (slice % 2 * 2);
        multiply(slice, {widen_levels<T, 0, 1>(words[0], low), widen_levels<T, 0, 1>(words[1], high),
                         widen_levels<T, 2, 3>(words[0], low), widen_levels<T, 2, 3>(words[1], high)});
      }
    } else {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        Fragment keys;
        load_matrices(keys, Ring::in_slice(key, slice));
        multiply(slice, keys);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = (halves[0][i] + halves[1][i]) * scale;
    if (!Plain && cap != 0) {
#pragma unroll
      for (float& each : scores) each = capped_score(each, 1, cap);
    }
  }

  /// Starts from the larger of each query's scores for two keys, in place of a running maximum.
  __device__ __forceinline__ void unify(u32 one_key, u32 other_key) {
    float scores[4];
    score(Ring::piece_at(lane_index() % 16 < 8 ? one_key : other_key, 0, lane_index() / 16), scores);
    shift[0] = fmaxf(scores[0], scores[2]);
    shift[1] = fmaxf(scores[1], scores[3]);
    headroom = headroom_of(T);
  }

  /// Takes in the keys `from` to `to`, inclusive, of a stage.
  __device__ __forceinline__ void attend(u32 stage, u32 scales, int from, int to) {
    const int lane = lane_index();
    float scores[4];
    score(Ring::piece_at(stage, lane % 16, lane / 16), scores, scales);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = (lane / 4) + (i / 2 * 8);
      if (key < from || key > to) scores[i] = -INFINITY;
    }
    const float seen[] = {fmaxf(scores[0], scores[2]), fmaxf(scores[1], scores[3])};
    if (__any_sync(kAllLanes, seen[0] - shift[0] > headroom || seen[1] - shift[1] > headroom) != 0) raise_shifts(seen);

    u32 weights[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float first = fast_exp2(scores[2 * i] - shift[0]);
      const float second = fast_exp2(scores[(2 * i) + 1] - shift[1]);
      weight[0] += first, weight[1] += second;
      weights[i] = transpose(pack_halves(first, second, T));
    }
    if constexpr (Ring::kFp8) {
      add_levels(stage + Ring::kValuesAt, scales + kPageTokens, weights);
    } else {
      add_values(stage + Ring::kValuesAt, weights);
    }
  }

  /// A sink is a key with a fixed score and no value. One warp of one split adds those of the team's heads.
  __device__ __forceinline__ void add_sinks(const AttentionArguments& args, const Team& team) {
    const int first = lane_index() % 4 * 2;
    const float sinks[] = {sink_score(args, team.first_head + min(first, team.heads - 1)),
                           sink_score(args, team.first_head + min(first + 1, team.heads - 1))};
    raise_shifts(sinks);
    if (lane_index() >= 4) return;
    weight[0] += fast_exp2(sinks[0] - shift[0]), weight[1] += fast_exp2(sinks[1] - shift[1]);
  }

  /// The channel of `out[slice][2 * half]` and the next.
  static __device__ int channel_of(int slice, int half) {
    return (16 * slice) + (Ring::kFp8 ? (lane_index() / 4 * 2) + half : (lane_index() / 4) + (8 * half));
  }

 private:
  __device__ __forceinline__ void add_values(u32 rows, const u32 (&weights)[2]) {
    const int lane = lane_index();
    const u32 values = Ring::piece_at(rows, (lane % 8) + (lane / 16 * 8), lane / 8 % 2);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      Fragment a;
      load_matrices_transposed(a, Ring::in_slice(values, slice));
      mma<T>(out[slice], a, weights[0], weights[1]);
    }
  }

  /// A word of a transposed load has two channels of one key, and then the same two of the next key.
  __device__ __forceinline__ void add_levels(u32 rows, u32 scales, const u32 (&weights)[2]) {
    const int lane = lane_index();
    const u32 values = Ring::piece_at(rows, lane % 16, lane / 16);
    const u32 low = level_multipliers<T, 0, 1>(shared_at<std::uint16_t>(scales + (lane % 4 * 2)));
    const u32 high = level_multipliers<T, 0, 1>(shared_at<std::uint16_t>(scales + (lane % 4 * 2) + 8));
    Fragment levels;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice % 2 == 0) load_matrices_transposed(levels, Ring::in_slice(values, slice / 2));
      const u32* words = levels + (slice % 2 * 2);
      mma<T>(out[slice],
             {widen_levels<T, 0, 2>(words[0], low), widen_levels<T, 1, 3>(words[0], low),
              widen_levels<T, 0, 2>(words[1], high), widen_levels<T, 1, 3>(words[1], high)},
             weights[0], weights[1]);
    }
  }

  __device__ __forceinline__ void raise_shifts(const float (&seen)[2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float raised = fmaxf(shift[i], largest_of_lanes<4, kWarpSize>(seen[i]));
      const float shrink = fast_exp2(shift[i] - raised);
      shift[i] = raised;
      weight[i] *= shrink;
#pragma unroll
      for (auto& slice : out) slice[i] *= shrink, slice[i + 2] *= shrink;
    }
  }
};

/// The block's warps take turns at the pages of one split of the context.
template <int D, CacheType C>
class PageWalk {
 public:
  /// Starts to fill the warp's ring. The cached tokens do not depend on this step, so this may precede `await_inputs`.
  __device__ __forceinline__ PageWalk(const AttentionArguments& args, const TokenRow& token, int kv_head, int split,
                                      int splits, u32 ring)
      : args_(args), token_(token), kv_head_(kv_head), ring_(ring) {
    const int first_page = first_visible(args, token) / kPageTokens;
    const int pages = (token.position / kPageTokens) + 1 - first_page;
    first_ = first_page + (split * pages / splits) + warp_index();
    end_ = first_page + ((split + 1) * pages / splits);
#pragma unroll 1
    for (int turn = 0; turn < Ring::kStages; ++turn) fetch(turn);
  }

  /// The new token's key and value come from `vectors`. If `caches`, they also join an FP8 cache.
  template <DType T, bool Plain>
  __device__ __forceinline__ void run(RunningAttention<T, D, C, Plain>& attention, const HeadVectors<D>& vectors,
                                      bool caches) {
    const int first_key = first_visible(args_, token_);
#pragma unroll 1
    for (int turn = 0, page = first_; page < end_; ++turn, page += kHeadWarps) {
      const int newest = token_.position - (page * kPageTokens);
      await_copies<Ring::kStages - 1>();
      __syncwarp();
      if (newest < kPageTokens) {
        if constexpr (Ring::kFp8) {
          insert_levels<T>(vectors, turn, newest, caches);
        } else {
          insert(vectors, turn, newest);
        }
        __syncwarp();
      }
      attention.attend(stage(turn), scales(turn), first_key - (page * kPageTokens), newest);
      __syncwarp();
      fetch(turn + Ring::kStages);
    }
  }

 private:
  using Ring = PageRing<D, C>;

  __device__ u32 stage(int turn) const { return ring_ + (turn % Ring::kStages * Ring::kStageBytes); }
  __device__ u32 scales(int turn) const {
    return ring_ + Ring::kScalesAt + (turn % Ring::kStages * CacheLayout::kHeadPageRows);
  }

  /// Puts the new token's key and value into this row of the stage.
  __device__ __forceinline__ void insert(const HeadVectors<D>& vectors, int turn, int row) const {
#pragma unroll
    for (int base = 0; base < 2 * Ring::kRowPieces; base += kWarpSize) {
      const int vector = (base + lane_index()) / Ring::kRowPieces;
      const int piece = lane_index() % Ring::kRowPieces;
      if (vector > kValueVector) continue;
      shared_at<uint4>(Ring::piece_at(stage(turn) + (vector * Ring::kValuesAt), row, piece)) =
          reinterpret_cast<const uint4*>(vectors.built[vector])[piece];
    }
  }

  /// The same, rounded to FP8. Half of the warp takes the key, and half the value, four channels at a time.
  template <DType T>
  __device__ __forceinline__ void insert_levels(const HeadVectors<D>& vectors, int turn, int row, bool caches) const {
    constexpr int kLanes = kWarpSize / 2;
    constexpr int kWords = D / kLanes / 4;
    const int vector = fresh_lane_index() / kLanes;
    const int first = fresh_lane_index() % kLanes * 4 * kWords;
    u32 pairs[2 * kWords];
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) pairs[i] = reinterpret_cast<const u32*>(vectors.built[vector] + first)[i];
    const format::CacheScale scale = to_levels<kLanes, 2 * kWords>(pairs, T);

    const KvCache<C> cache(args_);
    const int head_page = cache.head_page(token_, token_.position, kv_head_);
    if (first == 0) shared_at<std::uint8_t>(scales(turn) + CacheLayout::row(vector, row)) = scale.code;
    if (first == 0 && caches) *cache.scale(head_page, vector, row) = scale.code;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int channel = first + (4 * i);
      const u32 word = pairs[2 * i] | (pairs[(2 * i) + 1] << 16U);
      shared_at<u32>(Ring::piece_at(stage(turn) + (vector * Ring::kValuesAt), row, channel / 16) + (channel % 16)) =
          word;
      if (caches && channel < cache.pitch())
        *reinterpret_cast<u32*>(cache.vector(head_page, vector, row) + channel) = word;
    }
  }

  /// Rows from the new token on become zero: they may hold anything, and a weight of zero would not cancel a NaN.
  __device__ __forceinline__ void fetch(int turn) {
    const int lane = lane_index();
    const int page = first_ + (turn * kHeadWarps);
    if (page < end_) {
      // Each lane looks up one of the warp's next 32 pages.
      if (turn % kWarpSize == 0) page_ids_ = page_at(args_.tables, token_, min(page + (lane * kHeadWarps), end_ - 1));
      const KvCache<C> cache(args_);
      const int piece = lane % Ring::kRowPieces;
      const int tokens = cache.has_piece(piece) ? token_.position - (page * kPageTokens) : 0;
      const int head_page = cache.head_page(__shfl_sync(kAllLanes, page_ids_, turn), kv_head_);
      const auto* from = cache.first_piece(head_page, piece);
      const u32 to = opaque(Ring::piece_at(stage(turn), lane / Ring::kRowPieces, piece));
#pragma unroll
      for (int i = 0; i < 2 * kPageTokens; i += kWarpSize / Ring::kRowPieces) {
        const int row = i + (lane / Ring::kRowPieces);
        cache.template copy_piece<true>(Ring::in_row(to, i), from, row, row % kPageTokens < tokens);
      }
      if (Ring::kFp8 && lane <= kValueVector) {
        cache.copy_scales(scales(turn) + (lane * kPageTokens), head_page, lane, token_.position - (page * kPageTokens));
      }
    }
    commit_copies();
  }

  const AttentionArguments& args_;
  TokenRow token_;
  int kv_head_;
  u32 ring_;
  int first_;
  int end_;
  int page_ids_ = 0;
};

}  // namespace halfweight::gpu
