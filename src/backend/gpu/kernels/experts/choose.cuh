// Chooses one token's experts from its logits. A block does it, and each thread finds the ranks of some experts by
// counting those that beat them, which takes no more than two barriers.
#pragma once

#include <climits>

#include "backend/gpu/kernels/common/primitives.cuh"
#include "backend/gpu/kernels/experts/routing.h"

namespace halfweight::gpu {

/// An integer that sorts as the logit does. NaNs get a place too, so the ranks are always a permutation.
__device__ inline int sort_key(float logit) {
  const int bits = __float_as_int(logit);
  return bits < 0 ? -(bits & 0x7FFFFFFF) : bits;
}

__device__ inline float logit_of(int key) { return key < 0 ? -__int_as_float(-key) : __int_as_float(key); }

/// It takes two instructions, where the compiler would take three.
__device__ inline void count_if_above(int& count, int key, int bar) {
#ifdef HALFWEIGHT_HIP
  count += key > bar ? 1 : 0;
#else
  asm("{.reg .pred p; setp.gt.s32 p,%1,%2; @p add.s32 %0,%0,1;}" : "+r"(count) : "r"(key), "r"(bar));
#endif
}

/// The shared memory in which a block ranks the experts.
class Ranking {
 public:
  static HALFWEIGHT_SHARED int bytes(int experts) { return 3 * round_up(experts, 4) * int{sizeof(int)}; }

  /// `memory` is aligned to 16 bytes.
  __device__ Ranking(void* memory, int experts) : keys_(static_cast<int*>(memory)), padded_(round_up(experts, 4)) {
    const auto pad = static_cast<int>(experts + threadIdx.x);
    if (pad < padded_) keys_[pad] = INT_MIN;
  }

  __device__ void set_logit(int expert, float logit) const { keys_[expert] = sort_key(logit); }

  /// Gives the expert its place among the sorted ones, once all logits are set.
  __device__ void rank(int expert) const {
    const int own = keys_[expert];
    // An equal key beats this one if its expert comes first. The loop settles that for whole groups of four experts.
    const int own_group = expert / 4 * 4;
    const int4 near = *reinterpret_cast<const int4*>(keys_ + own_group);
    const auto ties = [&](int key, int i) { return key == own && own_group + i < expert ? 1 : 0; };
    int counts[4] = {ties(near.x, 0), ties(near.y, 1), ties(near.z, 2), 0};
#pragma unroll 8
    for (int first = 0; first < padded_; first += 4) {
      const int4 keys = *reinterpret_cast<const int4*>(keys_ + first);
      const int bar = first < own_group ? own - 1 : own;
      count_if_above(counts[0], keys.x, bar), count_if_above(counts[1], keys.y, bar);
      count_if_above(counts[2], keys.z, bar), count_if_above(counts[3], keys.w, bar);
    }
    const int ahead = counts[0] + counts[1] + counts[2] + counts[3];
    keys_[padded_ + ahead] = own;
    keys_[(2 * padded_) + ahead] = expert;
  }

  [[nodiscard]] __device__ float logit_at(int rank) const { return logit_of(keys_[padded_ + rank]); }
  [[nodiscard]] __device__ int expert_at(int rank) const { return keys_[(2 * padded_) + rank]; }

 private:
  /// Three arrays: the keys by expert, the keys by rank, and the experts by rank.
  int* keys_;
  int padded_;
};

/// The whole block calls it, when its threads have set all logits.
__device__ __forceinline__ void rank_experts(int experts, const Ranking& ranking) {
  __syncthreads();
  for (auto expert = static_cast<int>(threadIdx.x); expert < experts; expert += static_cast<int>(blockDim.x)) {
    ranking.rank(expert);
  }
  __syncthreads();
}

/// Writes the token's part of the routing, once the experts are ranked.
__device__ __forceinline__ void write_choices(const RouteArguments& args, int token, bool pads,
                                              const Ranking& ranking) {
  const RoutingShape& shape = args.shape;
  if (threadIdx.x >= kWarpSize) return;

  static_assert(kMaxChosen <= kWarpSize);
  const int slot = lane_index();
  const auto exponential = [&](int rank) { return expf(ranking.logit_at(rank) - ranking.logit_at(0)); };
  float part = 0;
  for (int rank = slot; rank < (args.softmax_of_all ? shape.experts : shape.chosen); rank += kWarpSize) {
    part += exponential(rank);
  }
  const float total = warp_total(part);
  if (slot >= shape.chosen) return;

  const Routing& routing = args.routing;
  const int expert = ranking.expert_at(slot);
  const float weight = exponential(slot) / total;
  routing.experts[(token * shape.chosen) + slot] = pads ? kNoExpert : expert;
  routing.weights[(token * shape.chosen) + slot] = weight;
  if (args.sorts || args.handover.inboxes != nullptr) return;
  routing.chunks[slot] = {.first_row = slot, .expert = static_cast<std::int16_t>(expert), .rows = 1};
  routing.terms[slot] = {.index = slot, .weight = weight};
  routing.rows[slot] = slot;
  *routing.chunk_count = shape.chosen;
}

__device__ inline bool is_padding(const RouteArguments& args, int token) {
  return args.step_rows != nullptr && args.step_rows[token].kind == RowKind::kPadding;
}

}  // namespace halfweight::gpu
