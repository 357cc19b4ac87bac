// Merges attention over parts of a context: a block's warps through shared memory, a token's splits through mailboxes.
#pragma once

#include "backend/gpu/kernels/attention/page_walk.cuh"
#include "backend/gpu/kernels/sync/mailbox.cuh"

namespace halfweight::gpu {

/// A warp's or split's result: for each head, the weighted sum of values, and one more quad with the shift and weight.
template <int D>
struct Partial {
  static constexpr int kQuads = D / 4;
  float4 quads[kTeamHeads][kQuads + 1];
};

/// Four channels of one head's result.
struct Part {
  float4 sum{};
  float shift = kNoScore;
  float weight = 0;

  __device__ void add(const Part& other, float share) {
    sum += {other.sum.x * share, other.sum.y * share, other.sum.z * share, other.sum.w * share};
    weight += other.weight * share;
  }
};

/// Brings the parts to the highest of their shifts, and adds them.
template <int Count>
__device__ __forceinline__ Part rescale_and_add(const Part (&parts)[Count]) {
  Part total;
#pragma unroll
  for (const Part& part : parts) total.shift = fmaxf(total.shift, part.shift);
#pragma unroll
  for (const Part& part : parts) total.add(part, fast_exp2(part.shift - total.shift));
  return total;
}

/// The shift is stored relative to `reference`.
template <DType T, int D, CacheType C, bool Plain>
__device__ __forceinline__ void store_partial(const RunningAttention<T, D, C, Plain>& attention,
                                              const float (&reference)[2], Partial<D>& partial) {
  const int lane = lane_index();
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    float4* quads = partial.quads[(lane % 4 * 2) + query];
#pragma unroll
    for (int i = 0; i < D / 8; ++i) {
      reinterpret_cast<float*>(quads)[attention.channel_of(i / 2, i % 2)] = attention.out[i / 2][(i % 2 * 2) + query];
    }
    const float weight = lanes_total<4, kWarpSize>(attention.weight[query]);
    if (lane < 4) quads[Partial<D>::kQuads] = {attention.shift[query] - reference[query], weight, 0, 0};
  }
}

/// The warps' partials lie at the start of their rings.
template <int D, CacheType C>
__device__ __forceinline__ Part merge_warps(u32 rings, int head, int quad) {
  Part parts[kHeadWarps];
#pragma unroll
  for (int warp = 0; warp < kHeadWarps; ++warp) {
    const float4* quads = shared_at<Partial<D>>(rings + (warp * PageRing<D, C>::kBytes)).quads[head];
    parts[warp] = {quads[quad], quads[Partial<D>::kQuads].x, quads[Partial<D>::kQuads].y};
  }
  return rescale_and_add(parts);
}

/// What a split sends. Under a unified maximum it is first brought to the common reference, so its shift is 0.
template <bool Unified>
__device__ __forceinline__ Part as_message(const Part& part) {
  const float share = Unified ? fast_exp2(part.shift) : 1;
  return {.sum = {as_message(part.sum.x * share), as_message(part.sum.y * share), as_message(part.sum.z * share),
                  as_message(part.sum.w * share)},
          .shift = Unified ? 0 : fminf(part.shift, FLT_MAX),
          .weight = as_message(part.weight * share)};
}

/// Waits for `count` consecutive boxes, and merges them into `total`.
template <bool Unified, int D>
__device__ __forceinline__ Part receive(Part total, const Partial<D>* boxes, int count, int head, int quad) {
  constexpr int kDepth = kSplitsAtOnce - 1;
#pragma unroll 1
  for (; count > 0; count -= kDepth, boxes += kDepth) {
    Part parts[kDepth + 1];
    parts[kDepth] = total;
    Deadline deadline;
    for (bool arrived = false; !arrived;) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const float4* quads = boxes[i].quads[head];
        peek(parts[i].sum, quads + quad, i < count);
        peek(parts[i].weight, &quads[Partial<D>::kQuads].y, i < count);
        if constexpr (!Unified) peek(parts[i].shift, &quads[Partial<D>::kQuads].x, i < count);
      }
      deadline.check();  // Here the loads hide it. After them, it would take registers from the loop over pages.
      total = {};
      bool shifts_arrived = true;
#pragma unroll
      for (int i = kDepth; i >= 0; --i) {
        total.add(parts[i], 1);
        shifts_arrived &= Unified || !isnan(parts[i].shift);
      }
      arrived = shifts_arrived && !isnan(total.sum.x + total.sum.y + total.sum.z + total.sum.w + total.weight);
    }
    if constexpr (!Unified) total = as_message<false>(rescale_and_add(parts));
  }
  return total;
}

}  // namespace halfweight::gpu
