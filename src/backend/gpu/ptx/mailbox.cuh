// Hands fp32 results from one running block to another with no fence: the data is its own flag.
//
// An empty box holds NaNs, and no NaN is ever sent. So a receiver computes with whatever it finds, and looks again if
// the result is NaN. Each 32-bit word arrives whole, but not in any order.
#pragma once

#include "backend/gpu/ptx/bits.cuh"

namespace halfweight::gpu {

/// What is larger than this, or NaN, is sent as +infinity, so that no sum of a few thousand messages is NaN.
inline constexpr float kLargestMessage = 0x1p110F;

__device__ inline float as_message(float value) { return fabsf(value) <= kLargestMessage ? value : INFINITY; }

__device__ inline void send(float4* box, float4 value) {
  asm volatile("st.relaxed.gpu.global.v4.f32 [%0],{%1,%2,%3,%4};" ::"l"(box), "f"(value.x), "f"(value.y), "f"(value.z),
               "f"(value.w));
}

/// Leaves `value` as it is unless `wanted`.
__device__ inline void peek(float4& value, const float4* box, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.u32 p,%5,0; @p ld.relaxed.gpu.global.v4.f32 {%0,%1,%2,%3},[%4];}"
               : "+f"(value.x), "+f"(value.y), "+f"(value.z), "+f"(value.w)
               : "l"(box), "r"(wanted ? 1 : 0));
}

__device__ inline void peek(float& value, const float* box, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.u32 p,%2,0; @p ld.relaxed.gpu.global.f32 %0,[%1];}"
               : "+f"(value)
               : "l"(box), "r"(wanted ? 1 : 0));
}

__device__ inline void empty(float4* box) { *box = {NAN, NAN, NAN, NAN}; }

}  // namespace halfweight::gpu
