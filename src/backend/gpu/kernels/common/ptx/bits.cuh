// Byte shuffles, small products and 16-bit conversions.
#pragma once

#include "backend/gpu/kernels/common/values.cuh"

namespace halfweight::gpu {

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

/// a * b + c in one instruction, where the compiler would shift and combine.
__device__ inline u32 multiply_add(u32 a, u32 b, u32 c) {
  asm("mad.lo.u32 %0,%0,%1,%2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

/// c plus the four products of a byte of `a` and a byte of `b`.
__device__ inline u32 dot_bytes(u32 a, u32 b, u32 c) { return __dp4a(a, b, c); }

/// c plus the two products of a half and a byte: of the low pair of bytes if `pair` is 0, else of the high one.
__device__ inline u32 dot_halves(u32 halves, u32 bytes, int pair, u32 c) {
  return pair == 0 ? __dp2a_lo(halves, bytes, c) : __dp2a_hi(halves, bytes, c);
}

/// Flips bits unless `condition` is 0, in one predicated instruction, where the compiler would select and combine.
__device__ inline void xor_if(u32& value, u32 bits, u32 condition) {
  asm("{.reg .pred p; setp.ne.u32 p,%2,0; @p xor.b32 %0,%0,%1;}" : "+r"(value) : "r"(bits), "r"(condition));
}

/// Clears each half of `pair` that equals that half of `unwanted`. As float16, all four are numbers other than 0.
__device__ inline u32 clear_equal_halves(u32 pair, u32 unwanted) {
  u32 kept = 0;
  asm("set.ne.u32.f16x2 %0,%1,%2;" : "=r"(kept) : "r"(pair), "r"(unwanted));
  return pair & kept;
}

/// Hides where a value came from, so that the compiler neither recomputes it nor merges the operations around it.
__device__ inline u32 opaque(u32 value) {
  asm("" : "+r"(value));
  return value;
}

/// `lane_index`, read anew: the compiler would compute what follows from it before a loop, and spill that.
__device__ inline int fresh_lane_index() {
  int lane;
  asm volatile("mov.u32 %0,%%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < kWarpSize);
  return lane;
}

/// `running_total` in two instructions a round.
__device__ inline u32 inclusive_scan(u32 value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    asm("{.reg .u32 t; .reg .pred p; shfl.sync.up.b32 t|p,%0,%1,0,-1; @p add.u32 %0,%0,t;}"
        : "+r"(value)
        : "r"(distance));
  }
  return value;
}

/// Two scans side by side, which the compiler would run one after the other.
__device__ inline uint2 inclusive_scan(uint2 values) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    asm("{.reg .u32 t, u; .reg .pred p; shfl.sync.up.b32 t,%0,%2,0,-1; shfl.sync.up.b32 u|p,%1,%2,0,-1;"
        "@p add.u32 %0,%0,t; @p add.u32 %1,%1,u;}"
        : "+r"(values.x), "+r"(values.y)
        : "r"(distance));
  }
  return values;
}

/// 2^value in one instruction. Results below 2^-126 become zero.
__device__ inline float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0,%0;" : "+f"(value));
  return value;
}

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

/// One half of a pair, twice. It costs no instruction, since 16-bit arithmetic can read its operands that way.
__device__ inline u32 repeat_half(u32 pair, int half) {
  if (half == 0) {
    asm("{.reg .b16 low, high; mov.b32 {low,high},%0; mov.b32 %0,{low,low};}" : "+r"(pair));
  } else {
    asm("{.reg .b16 low, high; mov.b32 {low,high},%0; mov.b32 %0,{high,high};}" : "+r"(pair));
  }
  return pair;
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

/// Loads what an earlier kernel wrote. With dependent launch, L1 could still hold what was there before.
template <typename T>
__device__ inline T load_result(const T* from) {
  return __ldcg(from);
}

}  // namespace halfweight::gpu
