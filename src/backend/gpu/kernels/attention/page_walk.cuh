// One warp's attention of a team's queries over its share of a request's pages.
//
// Both GEMMs are transposed, scores = K Q^T and out = V^T P^T, so that the queries are the tensor core's narrow
// side. A lane holds queries 2 * (lane % 4) and the next: their scores for keys lane / 4 and lane / 4 + 8 of a page,
// and their outputs for channels lane / 4 and lane / 4 + 8 of each 16.
#pragma once

#include "backend/gpu/kernels/attention/heads.cuh"
#include "backend/gpu/kernels/attention/softmax.cuh"
#include "backend/gpu/kernels/common/ptx/mma.cuh"
#include "backend/gpu/kernels/common/ptx/shared.cuh"

namespace halfweight::gpu {

/// A warp's ring in shared memory, from a multiple of `kBankBytes`. A stage is 16 key rows and 16 value rows.
template <int D>
struct PageRing {
  static constexpr int kStages = kKernelSet == KernelSet::kHopper || D <= 128 ? 2 : 1;
  static constexpr int kRowPieces = D * sizeof(Half) / 16;
  static constexpr int kRowBytes = kRowPieces * 16;
  static constexpr int kValuesAt = kPageTokens * kRowBytes;
  static constexpr int kStageBytes = 2 * kValuesAt;
  static constexpr int kBytes = kStages * kStageBytes;

  /// The pieces of a row are swizzled, which spreads the same piece of eight rows over the banks.
  /// The exclusive-or comes last for the sake of `stream_16`.
  static __device__ u32 piece_at(u32 stage, int row, int piece) {
    return (stage + (row * kRowBytes) + (piece / 8 * kBankBytes)) ^ ((piece ^ row) % 8 * 16);
  }
  /// From a piece's address to that of the same piece `rows` further on. Adding the rows must not carry.
  static __device__ u32 in_row(u32 piece, int rows) { return (piece ^ (rows % 8 * 16)) + (rows * kRowBytes); }
  /// From the address of a row's piece 0 or 1 to that of the same piece in a later slice of 16 channels.
  static __device__ u32 in_slice(u32 piece, int slice) {
    return (piece ^ (slice * 32 % kBankBytes)) + (slice * 32 / kBankBytes * kBankBytes);
  }
};

template <DType T, int D>
struct RunningAttention {
  using Ring = PageRing<D>;
  static constexpr int kSlices = D / 16;

  /// The tensor core's B operand: channels 2 * (lane % 4) and the next of each eight, of query lane / 4.
  u32 queries[2 * kSlices];
  float out[kSlices][4] = {};
  float shift[2] = {kNoScore, kNoScore};
  /// The total weight of the keys that this lane has seen.
  float weight[2] = {};
  float scale;
  float headroom = 0;

  __device__ __forceinline__ RunningAttention(const HeadVectors<D>& vectors, float scale_dim)
      : scale(score_scale(scale_dim)) {
    const auto* query = reinterpret_cast<const u32*>(vectors.built[kFirstQueryVector + (lane_index() / 4)]);
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) queries[i] = query[(4 * i) + (lane_index() % 4)];
  }

  /// Lane i gives the shared address of piece i / 16 of key i % 16.
  __device__ __forceinline__ void score(u32 key, float (&scores)[4]) const {
    float halves[2][4] = {};  // Two sums, so that an instruction need not wait for the one before it.
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      Fragment a;
      load_matrices(a, Ring::in_slice(key, slice));
      mma<T>(halves[slice % 2], a, queries[2 * slice], queries[(2 * slice) + 1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = (halves[0][i] + halves[1][i]) * scale;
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
  __device__ __forceinline__ void attend(u32 stage, int from, int to) {
    const int lane = lane_index();
    float scores[4];
    score(Ring::piece_at(stage, lane % 16, lane / 16), scores);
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
    const u32 values = Ring::piece_at(stage + Ring::kValuesAt, (lane % 8) + (lane / 16 * 8), lane / 8 % 2);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      Fragment a;
      load_matrices_transposed(a, Ring::in_slice(values, slice));
      mma<T>(out[slice], a, weights[0], weights[1]);
    }
  }

 private:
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
template <int D>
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

  /// The new token's key and value come from `vectors`.
  template <DType T>
  __device__ __forceinline__ void run(RunningAttention<T, D>& attention, const HeadVectors<D>& vectors) {
    const int first_key = first_visible(args_, token_);
#pragma unroll 1
    for (int turn = 0, page = first_; page < end_; ++turn, page += kHeadWarps) {
      const int newest = token_.position - (page * kPageTokens);
      await_copies<Ring::kStages - 1>();
      __syncwarp();
      if (newest < kPageTokens) {
#pragma unroll
        for (int base = 0; base < 2 * Ring::kRowPieces; base += kWarpSize) {
          const int vector = (base + lane_index()) / Ring::kRowPieces;
          const int piece = lane_index() % Ring::kRowPieces;
          if (vector > kValueVector) continue;
          shared_at<uint4>(Ring::piece_at(stage(turn) + (vector * Ring::kValuesAt), newest, piece)) =
              reinterpret_cast<const uint4*>(vectors.built[vector])[piece];
        }
        __syncwarp();
      }
      attention.attend(stage(turn), first_key - (page * kPageTokens), newest);
      __syncwarp();
      fetch(turn + Ring::kStages);
    }
  }

 private:
  using Ring = PageRing<D>;

  __device__ u32 stage(int turn) const { return ring_ + (turn % Ring::kStages * Ring::kStageBytes); }

  /// Rows from the new token on become zero: they may hold anything, and a weight of zero would not cancel a NaN.
  __device__ __forceinline__ void fetch(int turn) {
    const int lane = lane_index();
    const int page = first_ + (turn * kHeadWarps);
    if (page < end_) {
      // Each lane looks up one of the warp's next 32 pages.
      if (turn % kWarpSize == 0)
        page_ids_ = args_.tables.pages[token_.pages + min(page + (lane * kHeadWarps), end_ - 1)];
      const KvCache cache(args_);
      const int piece = lane % Ring::kRowPieces;
      const int tokens = cache.has_piece(piece) ? token_.position - (page * kPageTokens) : 0;
      const auto* from = cache.first_piece(__shfl_sync(kAllLanes, page_ids_, turn), kv_head_, piece);
      const u32 to = opaque(Ring::piece_at(stage(turn), lane / Ring::kRowPieces, piece));
#pragma unroll
      for (int i = 0; i < 2 * kPageTokens; i += kWarpSize / Ring::kRowPieces) {
        const int row = i + (lane / Ring::kRowPieces);
        cache.copy_piece<true>(Ring::in_row(to, i), from, row, row % kPageTokens < tokens);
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
