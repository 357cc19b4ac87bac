// Hands fp32 results from one running block to another with no fence: the data is its own flag.
//
// A box holds the complement of each value's bits, and zero while it is empty. Arithmetic never yields the one NaN
// whose bits are all ones. Each 32-bit word arrives whole, but not in any order.
#pragma once

#include "backend/gpu/ptx/bits.cuh"

namespace halfweight::gpu {

__device__ inline void send(float2* box, float2 value) {
  asm volatile("st.relaxed.gpu.global.v2.u32 [%0],{%1,%2};" ::"l"(box), "r"(~__float_as_uint(value.x)),
               "r"(~__float_as_uint(value.y)));
}

__device__ inline void send(float4* box, float4 value) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0],{%1,%2,%3,%4};" ::"l"(box), "r"(~__float_as_uint(value.x)),
               "r"(~__float_as_uint(value.y)), "r"(~__float_as_uint(value.z)), "r"(~__float_as_uint(value.w)));
}

/// What a box holds now; `open` makes sense of it.
__device__ inline float2 peek(const float2* box) {
  float2 raw;
  asm volatile("ld.relaxed.gpu.global.v2.f32 {%0,%1},[%2];" : "=f"(raw.x), "=f"(raw.y) : "l"(box));
  return raw;
}

__device__ inline float4 peek(const float4* box) {
  float4 raw;
  asm volatile("ld.relaxed.gpu.global.v4.f32 {%0,%1,%2,%3},[%4];"
               : "=f"(raw.x), "=f"(raw.y), "=f"(raw.z), "=f"(raw.w)
               : "l"(box));
  return raw;
}

/// Turns peeked words into their values, and tells whether all had arrived.
template <typename... Floats>
__device__ inline bool open(Floats&... raw) {
  const bool arrived = ((__float_as_uint(raw) != 0) & ...);
  ((raw = __uint_as_float(~__float_as_uint(raw))), ...);
  return arrived;
}

}  // namespace halfweight::gpu
