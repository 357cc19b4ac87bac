// What decode and prefill attention share of the softmax. Scores are kept in units of log2.
#pragma once

#include <cfloat>
#include <numbers>

#include "backend/gpu/kernels/attention/attention.h"
#include "backend/gpu/kernels/common/primitives.cuh"

namespace halfweight::gpu {

/// The shift of a query that has seen no key. It is finite, so that the difference of two is a number.
inline constexpr float kNoScore = -FLT_MAX;

/// A key's weight is 2^(score - shift). The shift need not be the maximum score: it is raised only when a weight would
/// pass 2^headroom, near the top of the 16-bit type in which weights are multiplied by values.
__device__ constexpr float headroom_of(DType dtype) { return dtype == DType::kFloat16 ? 15 : 60; }

__device__ inline float score_scale(float scale_dim) { return std::numbers::log2e_v<float> * rsqrtf(scale_dim); }

/// 1 / value in one instruction.
__device__ inline float fast_inverse(float value) {
#ifdef HALFWEIGHT_HIP
  return __fdividef(1, value);
#else
  asm("rcp.approx.ftz.f32 %0,%0;" : "+f"(value));
  return value;
#endif
}

/// The soft cap of a score times `scale`. The hardware's tanh would be off by 0.02 at a cap of 50, so this takes
/// tanh(x) as 1 - 2 / (e^2x + 1).
__device__ inline float capped_score(float score, float scale, float cap) {
  const float limit = cap * std::numbers::log2e_v<float>;
  return fmaf(-2 * limit, fast_inverse(fast_exp2(score * (2 * scale * fast_inverse(cap))) + 1), limit);
}

__device__ inline float sink_score(const AttentionArguments& args, int head) {
  return args.sinks[head] * std::numbers::log2e_v<float>;
}

/// What turns a query's weighted sum of values into its output, once it has seen all keys.
__device__ inline float output_scale(const AttentionArguments& args, int head, float shift, float weight) {
  return fast_inverse(args.sinks == nullptr ? weight : weight + fast_exp2(sink_score(args, head) - shift));
}

/// The softmax over the splits of a context that have been merged so far.
struct MergedSplits {
  float shift = kNoScore;
  float weight = 0;

  /// Takes in another split. Returns the factors for the sums so far, and for that split's.
  __device__ float2 add(float other_shift, float other_weight) {
    const float raised = fmaxf(shift, other_shift);
    const float2 factors{fast_exp2(shift - raised), fast_exp2(other_shift - raised)};
    weight = (weight * factors.x) + (other_weight * factors.y);
    shift = raised;
    return factors;
  }
};

template <int First, int End>
__device__ inline float largest_of_lanes(float value) {
  return combine_lanes<First, End>(value, [](float a, float b) { return fmaxf(a, b); });
}

}  // namespace halfweight::gpu
