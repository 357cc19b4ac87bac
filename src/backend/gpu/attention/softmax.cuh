// One warp's running attention of 8 or 16 queries over pages in shared memory.
//
// Both products are transposed, scores = K Q^T and out = V^T P^T, so that the queries are the tensor core's narrow
// side. A lane holds queries 2 * (lane % 4) and the next one of each eight: their scores for keys lane / 4 and lane / 4
// + 8 of a page, and their outputs for channels lane / 4 and lane / 4 + 8 of each 16.
#pragma once

#include <cfloat>
#include <numbers>

#include "backend/gpu/attention/heads.cuh"
#include "backend/gpu/ptx/mma.cuh"
#include "backend/gpu/ptx/shared.cuh"

namespace halfweight::gpu {

/// The largest score of no keys. It is finite, so that the difference of two is a number.
inline constexpr float kNoScore = -FLT_MAX;

/// A page in shared memory: 16 key rows, then 16 value rows, padded to spread them over the banks.
template <int D>
struct StagedPage {
  static constexpr int kRowPieces = D * sizeof(Half) / 16;
  static constexpr int kRowBytes = (kRowPieces + 1) * 16;
  static constexpr int kValuesAt = kPageTokens * kRowBytes;
  static constexpr int kBytes = 2 * kValuesAt;

  /// `Threads` threads start copying the page's first `tokens` tokens. The rest becomes zero: it may hold anything, and
  /// a weight of zero would not cancel a NaN.
  template <int Threads>
  static __device__ __forceinline__ void fetch(u32 to, const Half* page, int pitch, int tokens, int thread) {
    const int piece = thread % kRowPieces;
#pragma unroll
    for (int i = 0; i < 2 * kPageTokens; i += Threads / kRowPieces) {
      const int row = i + (thread / kRowPieces);
      const bool valid = row % kPageTokens < tokens && piece * 8 < pitch;
      copy_16(to + (row * kRowBytes) + (piece * 16), page + (valid ? (row * pitch) + (piece * 8) : 0), valid);
    }
  }
};

template <DType T, int D, int Octets>
struct RunningAttention {
  static constexpr int kSlices = D / 16;
  using Page = StagedPage<D>;

  /// B fragments: channels 2 * (lane % 4) and the next of each eight, of query lane / 4 of each eight.
  u32 queries[Octets][2 * kSlices];
  float out[Octets][kSlices][4] = {};
  /// In units of log2.
  float largest[Octets][2];
  /// The weights of this lane's keys, until `total_weights` sums them.
  float weight[Octets][2] = {};
  float score_scale;

  __device__ explicit RunningAttention(int head_dim)
      : score_scale(std::numbers::log2e_v<float> * rsqrtf(static_cast<float>(head_dim))) {
#pragma unroll
    for (auto& pair : largest) pair[0] = pair[1] = kNoScore;
  }

  /// Takes in consecutive staged pages. `visible(key, query)` counts both from 0.
  template <int Pages, typename Visible>
  __device__ __forceinline__ void attend(u32 pages, const Visible& visible) {
    const int lane = lane_index();
    float scores[Pages][Octets][4] = {};
    const u32 keys = pages + (lane % 16 * Page::kRowBytes) + (lane / 16 * 16);
#pragma unroll
    for (int i = 0; i < kSlices * Pages; ++i) {
      Fragment a;
      load_matrices(a, keys + (i % Pages * Page::kBytes) + (i / Pages * 32));
#pragma unroll
      for (int o = 0; o < Octets; ++o) {
        mma<T>(scores[i % Pages][o], a, queries[o][i / Pages * 2], queries[o][(i / Pages * 2) + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < Pages * Octets * 4; ++i) {
      const int page = i / 4 / Octets;
      const int o = i / 4 % Octets;
      const bool seen =
          visible((page * kPageTokens) + (lane / 4) + (i / 2 % 2 * 8), (o * 8) + (lane % 4 * 2) + (i % 2));
      scores[page][o][i % 4] = seen ? scores[page][o][i % 4] * score_scale : -INFINITY;
    }
    raise_largest(scores);

    const u32 values =
        pages + Page::kValuesAt + (((lane % 8) + (lane / 16 * 8)) * Page::kRowBytes) + (lane / 8 % 2 * 16);
#pragma unroll
    for (int page = 0; page < Pages; ++page) {
      u32 weights[Octets][2];
#pragma unroll
      for (int i = 0; i < Octets * 2; ++i) {
        const int o = i / 2;
        const float first = exp2f(scores[page][o][i % 2 * 2] - largest[o][0]);
        const float second = exp2f(scores[page][o][(i % 2 * 2) + 1] - largest[o][1]);
        weight[o][0] += first, weight[o][1] += second;
        weights[o][i % 2] = transpose(pack_halves(first, second, T));
      }
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        Fragment a;
        load_matrices_transposed(a, values + (page * Page::kBytes) + (slice * 32));
#pragma unroll
        for (int o = 0; o < Octets; ++o) mma<T>(out[o][slice], a, weights[o][0], weights[o][1]);
      }
    }
  }

  __device__ __forceinline__ void total_weights() {
#pragma unroll
    for (int i = 0; i < Octets * 2; ++i) {
      float& sum = weight[i / 2][i % 2];
#pragma unroll
      for (int distance = 4; distance < kWarpSize; distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
  }

 private:
  /// After the first pages a new largest score is rare, so the warp votes before it pays for one.
  template <int Pages>
  __device__ __forceinline__ void raise_largest(const float (&scores)[Pages][Octets][4]) {
    float seen[Octets * 2];
    bool raised = false;
#pragma unroll
    for (int i = 0; i < Octets * 2; ++i) {
      seen[i] = largest[i / 2][i % 2];
#pragma unroll
      for (const auto& page : scores) seen[i] = fmaxf(seen[i], fmaxf(page[i / 2][i % 2], page[i / 2][(i % 2) + 2]));
      raised |= seen[i] > largest[i / 2][i % 2];
    }
    if (__any_sync(kAllLanes, raised) == 0) return;
#pragma unroll
    for (int i = 0; i < Octets * 2; ++i) {
#pragma unroll
      for (int distance = 4; distance < kWarpSize; distance *= 2) {
        seen[i] = fmaxf(seen[i], __shfl_xor_sync(kAllLanes, seen[i], distance));
      }
      const float shrink = exp2f(largest[i / 2][i % 2] - seen[i]);
      largest[i / 2][i % 2] = seen[i];
      weight[i / 2][i % 2] *= shrink;
#pragma unroll
      for (auto& slice : out[i / 2]) slice[i % 2] *= shrink, slice[(i % 2) + 2] *= shrink;
    }
  }
};

}  // namespace halfweight::gpu
