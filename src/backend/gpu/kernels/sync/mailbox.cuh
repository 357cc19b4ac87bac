// A mailbox, or box, hands a result from one running block to another with no fence: the data is its own flag. Every
// bit of an empty box is set, which is a NaN. This file has three protocols for messages, and one for reusing a box.
//
// Every access to a box is a relaxed one at the GPU's scope, to 32-bit words. In PTX's memory model such accesses do
// not race, and all threads agree on the order of the stores to each word. Nothing is promised between different words,
// so no protocol here concludes from one word that another has arrived.
#pragma once

#include "backend/gpu/kernels/common/ptx/bits.cuh"
#include "backend/gpu/kernels/sync/deadline.cuh"

namespace halfweight::gpu {

inline constexpr u32 kEmptyWord = 0xFFFFFFFF;

// Messages without NaNs. A receiver computes with whatever it finds, and looks again if the result is NaN.

/// What is larger than this, or NaN, is sent as +infinity, so that no sum of a few thousand messages is NaN.
inline constexpr float kLargestMessage = 0x1p110F;

__device__ inline float as_message(float value) { return fabsf(value) <= kLargestMessage ? value : INFINITY; }

__device__ inline void send(float* box, float value) {
  inject_delay();
  asm volatile("st.relaxed.gpu.global.f32 [%0],%1;" ::"l"(box), "f"(value));
}

__device__ inline void send(float4* box, float4 value) {
  inject_delay();
  asm volatile("st.relaxed.gpu.global.v4.f32 [%0],{%1,%2,%3,%4};" ::"l"(box), "f"(value.x), "f"(value.y), "f"(value.z),
               "f"(value.w));
}

/// For pairs of 16-bit values. They never look empty, since a conversion gives a NaN without a sign.
__device__ inline void send(u32* box, u32 pair) { send(reinterpret_cast<float*>(box), __uint_as_float(pair)); }

__device__ inline void send(uint2* box, uint2 pairs) {
  inject_delay();
  asm volatile("st.relaxed.gpu.global.v2.u32 [%0],{%1,%2};" ::"l"(box), "r"(pairs.x), "r"(pairs.y));
}

/// Leaves `value` as it is unless `wanted`.
__device__ inline void peek(float4& value, const float4* box, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.u32 p,%5,0; @p ld.relaxed.gpu.global.v4.f32 {%0,%1,%2,%3},[%4];}"
               : "+f"(value.x), "+f"(value.y), "+f"(value.z), "+f"(value.w)
               : "l"(box), "r"(wanted ? 1 : 0));
}

__device__ inline void peek(float2& value, const float2* box, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.u32 p,%3,0; @p ld.relaxed.gpu.global.v2.f32 {%0,%1},[%2];}"
               : "+f"(value.x), "+f"(value.y)
               : "l"(box), "r"(wanted ? 1 : 0));
}

__device__ inline void peek(float& value, const float* box, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.u32 p,%2,0; @p ld.relaxed.gpu.global.f32 %0,[%1];}"
               : "+f"(value)
               : "l"(box), "r"(wanted ? 1 : 0));
}

// Messages of any value. A receiver looks again until they have `all_arrived`.

__device__ inline float as_exact(float value) { return __uint_as_float(min(__float_as_uint(value), kEmptyWord - 1)); }

__device__ inline void send_exact(uint4* box, const float* values) {
  send(reinterpret_cast<float4*>(box),
       {as_exact(values[0]), as_exact(values[1]), as_exact(values[2]), as_exact(values[3])});
}

__device__ inline void send_exact(float* box, float value) { send(box, as_exact(value)); }

__device__ inline bool try_receive(float& value, const void* box) {
  peek(value, static_cast<const float*>(box), true);
  return __float_as_uint(value) != kEmptyWord;
}

__device__ inline float receive_exact(const float* box) {
  float value = 0;
  for (Deadline deadline; !try_receive(value, box);) deadline.check();
  return value;
}

__device__ inline void peek(u32& value, const u32* box, bool wanted) {
  peek(reinterpret_cast<float&>(value), reinterpret_cast<const float*>(box), wanted);
}

__device__ inline void peek(uint4& value, const uint4* box, bool wanted) {
  peek(reinterpret_cast<float4&>(value), reinterpret_cast<const float4*>(box), wanted);
}

template <int Count>
__device__ inline bool all_arrived(const uint4 (&quads)[Count]) {
  u32 largest = 0;
#pragma unroll
  for (const uint4& quad : quads) largest = __vimax3_u32(__vimax3_u32(largest, quad.x, quad.y), quad.z, quad.w);
  return largest != kEmptyWord;
}

// A box's only receiver empties it. A sender that has seen it empty may send again with no fence: both stores are to
// the same words, so its load orders them.

__device__ inline void empty(void* box) {
  const float word = __uint_as_float(kEmptyWord);
  send(static_cast<float4*>(box), {word, word, word, word});
}

__device__ inline void await_empty(const void* box) {
  uint4 quad{};
  for (Deadline deadline;; deadline.check()) {
    peek(quad, static_cast<const uint4*>(box), true);
    if ((quad.x & quad.y & quad.z & quad.w) == kEmptyWord) return;
  }
}

// Messages in boxes that nobody empties. Each has a tag in its lowest bit, which starts as 0 and alternates from one
// use of the box to the next. One bit is enough under two conditions, which exec/fuse.cpp provides:
// - Every use of a word has the same sender and the same readers, thread for thread. A reader has then seen the message
//   before this one, and so cannot see the one before that, which has the same tag.
// - What is sent next is computed from what all readers made of this message. No reader can then see the next message
//   in its place, or that would be its own cause, which the model's rule against values "out of thin air" forbids.

__device__ inline float with_tag(float value, u32 tag) { return __uint_as_float((__float_as_uint(value) & ~1U) | tag); }

__device__ inline void send_tagged(float* box, float value, u32 tag) { send(box, with_tag(value, tag)); }

__device__ inline void send_tagged(float4* box, const float* values, u32 tag) {
  send(box, {with_tag(values[0], tag), with_tag(values[1], tag), with_tag(values[2], tag), with_tag(values[3], tag)});
}

/// Stands in for a message that nobody sends. With a tag of 1 it is the smallest subnormal.
template <typename Vector>
__device__ inline Vector tagged_zero(u32 tag) {
  const float zero = __uint_as_float(tag);
  if constexpr (sizeof(Vector) == sizeof(float2)) {
    return {zero, zero};
  } else {
    return {zero, zero, zero, zero};
  }
}

/// The lowest bit of the result is set if a value has another tag.
__device__ inline u32 untagged(float2 values, u32 tag) {
  return (__float_as_uint(values.x) ^ tag) | (__float_as_uint(values.y) ^ tag);
}
__device__ inline u32 untagged(float4 values, u32 tag) {
  return untagged(float2{values.x, values.y}, tag) | untagged(float2{values.z, values.w}, tag);
}

}  // namespace halfweight::gpu
