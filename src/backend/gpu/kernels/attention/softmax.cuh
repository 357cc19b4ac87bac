// What decode and prefill attention share of the softmax. Scores are kept in units of log2.
#pragma once

#include <cfloat>
#include <numbers>

#include "backend/gpu/kernels/common/primitives.cuh"

namespace halfweight::gpu {

/// The shift of a query that has seen no key. It is finite, so that the difference of two is a number.
inline constexpr float kNoScore = -FLT_MAX;

/// A key's weight is 2^(score - shift). The shift need not be the maximum score: it is raised only when a weight would
/// pass 2^headroom, near the top of the 16-bit type in which weights are multiplied by values.
__device__ constexpr float headroom_of(DType dtype) { return dtype == DType::kFloat16 ? 15 : 60; }

__device__ inline float score_scale(float scale_dim) { return std::numbers::log2e_v<float> * rsqrtf(scale_dim); }

template <int First, int End>
__device__ inline float largest_of_lanes(float value) {
  return combine_lanes<First, End>(value, [](float a, float b) { return fmaxf(a, b); });
}

}  // namespace halfweight::gpu
