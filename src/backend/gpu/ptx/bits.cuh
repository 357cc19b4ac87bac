// Byte shuffles, warp sums and 16-bit conversions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "backend/gpu/runtime/launch.cuh"
#include "halfweight/options.h"

namespace halfweight::gpu {

using u32 = std::uint32_t;
using u64 = std::uint64_t;

/// Byte i of the result is the byte of b:a that nibble i of `selector` names.
__device__ inline u32 permute(u32 a, u32 b, u32 selector) {
  u32 result;
  asm("prmt.b32 %0,%1,%2,%3;" : "=r"(result) : "r"(a), "r"(b), "r"(selector));
  return result;
}

/// The four bytes of b:a that start at byte `at % 4`.
__device__ inline u32 byte_window(u32 a, u32 b, u32 at) {
  u32 result;
  asm("prmt.b32.f4e %0,%1,%2,%3;" : "=r"(result) : "r"(a), "r"(b), "r"(at));
  return result;
}

/// (a & b) | c in one instruction; with two constants the compiler would take two.
__device__ inline u32 and_or(u32 a, u32 b, u32 c) {
  u32 result;
  asm("lop3.b32 %0,%1,%2,%3,0xEA;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

/// One predicated instruction, where the compiler would select and then combine.
__device__ inline void xor_if(u32& value, u32 bits, u32 condition) {
  asm("{.reg .pred p; setp.ne.u32 p,%2,0; @p xor.b32 %0,%0,%1;}" : "+r"(value) : "r"(bits), "r"(condition));
}

/// Hides where a value came from, so that the compiler neither recomputes it nor merges the operations around it.
__device__ inline u32 opaque(u32 value) {
  asm("" : "+r"(value));
  return value;
}

/// Lane 0's value, in a form that the compiler keeps in a uniform register.
template <typename T>
__device__ inline T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

/// The sum over this lane and those below it.
__device__ inline u32 inclusive_scan(u32 value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    asm("{.reg .u32 t; .reg .pred p; shfl.sync.up.b32 t|p,%0,%1,0,-1; @p add.u32 %0,%0,t;}"
        : "+r"(value)
        : "r"(distance));
  }
  return value;
}

/// The sum over the lanes that differ from this one only in the bits from `First` up to `End`.
template <int First, int End>
__device__ inline float lanes_total(float value) {
#pragma unroll
  for (int bit = First; bit < End; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

__device__ inline float warp_total(float value) { return lanes_total<1, kWarpSize>(value); }

/// One instruction; results below 2^-126 become zero.
__device__ inline float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0,%0;" : "+f"(value));
  return value;
}

__device__ inline int warp_index() { return uniform(static_cast<int>(threadIdx.x) / kWarpSize); }
__device__ inline int lane_index() { return static_cast<int>(threadIdx.x) % kWarpSize; }

/// Rounds two values to 16 bits each; `low` gets the lower address.
__device__ inline u32 pack_halves(float low, float high, DType dtype) {
  u32 result;
  if (dtype == DType::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0,%1,%2;" : "=r"(result) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0,%1,%2;" : "=r"(result) : "f"(high), "f"(low));
  }
  return result;
}

__device__ inline uint2 pack_halves(float4 values, DType dtype) {
  return {pack_halves(values.x, values.y, dtype), pack_halves(values.z, values.w, dtype)};
}

/// a * b + c on both halves. Subnormals are kept.
template <DType T>
__device__ inline u32 fma_pair(u32 a, u32 b, u32 c) {
  if constexpr (T == DType::kBFloat16) {
    asm("fma.rn.bf16x2 %0,%0,%1,%2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0,%0,%1,%2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

__device__ inline float widen_half(std::uint16_t value, DType dtype) {
  return dtype == DType::kBFloat16 ? __uint_as_float(u32{value} << 16U) : __half2float(__ushort_as_half(value));
}

template <DType T>
__device__ inline float2 widen_pair(u32 pair) {
  if constexpr (T == DType::kBFloat16) return {__uint_as_float(pair << 16U), __uint_as_float(pair & 0xFFFF0000U)};
  return {widen_half(pair & 0xFFFFU, T), widen_half(pair >> 16U, T)};
}

}  // namespace halfweight::gpu
