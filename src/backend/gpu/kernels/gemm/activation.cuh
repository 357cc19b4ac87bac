// The activations of model/activation.h, in float32. In each of them, a NaN stays a NaN.
#pragma once

#include <numbers>

#include "model/activation.h"

namespace halfweight::gpu {

static_assert(kActivations == 5, "apply the new activation here");

/// value * sigmoid(argument). NVIDIA's intrinsics would double its instructions to handle subnormals, which do not
/// matter here: 1 absorbs such a power, and such a sigmoid becomes 0.
__device__ inline float times_sigmoid(float value, float argument) {
#ifdef HALFWEIGHT_HIP
  return __fdividef(value, 1 + __expf(-argument));
#else
  float sigmoid = -std::numbers::log2e_v<float> * argument;
  asm("ex2.approx.ftz.f32 %0,%0; add.f32 %0,%0,1.0; rcp.approx.ftz.f32 %0,%0;" : "+f"(sigmoid));
  return value * sigmoid;
#endif
}

/// An activation of two inputs.
template <Activation A = Activation::kSwiGlu>
__device__ inline float gated(float gate, float up) {
  if constexpr (A == Activation::kSwiGlu) {
    return times_sigmoid(gate, gate) * up;
  } else if constexpr (A == Activation::kGeGlu) {
    return times_sigmoid(gate, gate * fmaf(kGeluCubic * gate, gate, kGeluLinear)) * up;
  } else {
    static_assert(A == Activation::kClampedSwiGlu);
    const auto capped = [](float value) { return value > kClampedSwiGluLimit ? kClampedSwiGluLimit : value; };
    return times_sigmoid(capped(gate), kClampedSwiGluSlope * capped(gate)) * (1 - capped(-capped(up)));
  }
}

/// Calls `body.template operator()<A>()` if the activation has two inputs, and returns whether it has.
template <typename Body>
__device__ __forceinline__ bool with_gated_activation(Activation activation, const Body& body) {
  if (activation == Activation::kSwiGlu) return body.template operator()<Activation::kSwiGlu>(), true;
  if (activation == Activation::kGeGlu) return body.template operator()<Activation::kGeGlu>(), true;
  if (activation == Activation::kClampedSwiGlu) return body.template operator()<Activation::kClampedSwiGlu>(), true;
  return false;
}

__device__ inline float gated(Activation activation, float gate, float up) {
  with_gated_activation(activation, [&]<Activation A>() { gate = gated<A>(gate, up); });
  return gate;
}

__device__ inline float rectified(float value) { return value < 0 ? 0 : value; }

}  // namespace halfweight::gpu
