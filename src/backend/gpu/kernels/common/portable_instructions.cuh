// Plain C++ for the functions of ptx/bits.cuh, mma.cuh and shared.cuh that every kernel set uses. They are described
// there.
#pragma once

#ifdef HALFWEIGHT_HIP
#include <hip/hip_bfloat16.h>
#else
#include <cuda_bf16.h>
#endif

#include "backend/gpu/kernels/common/values.cuh"

namespace halfweight::gpu {

__device__ inline u32 permute(u32 a, u32 b, u32 selector) {
#ifdef HALFWEIGHT_HIP  // Its `__byte_perm` indexes an array. The instruction takes a selector of bytes, not of nibbles.
  return __builtin_amdgcn_perm(b, a, __builtin_amdgcn_perm(selector >> 4U, selector, 0x05010400) & 0x07070707U);
#else
  return __byte_perm(a, b, selector);
#endif
}

__device__ inline u32 byte_window(u32 a, u32 b, u32 at) { return __funnelshift_r(a, b, at * 8); }
__device__ inline u32 and_or(u32 a, u32 b, u32 c) { return (a & b) | c; }
__device__ inline u32 multiply_add(u32 a, u32 b, u32 c) { return (a * b) + c; }
__device__ inline void xor_if(u32& value, u32 bits, u32 condition) { value ^= condition != 0 ? bits : 0; }
__device__ inline u32 clear_equal_halves(u32 pair, u32 unwanted) {
  const u32 differences = pair ^ unwanted;
  return pair & (((differences & 0xFFFFU) != 0 ? 0xFFFFU : 0) | (differences > 0xFFFFU ? 0xFFFF0000U : 0));
}
__device__ inline u32 repeat_half(u32 pair, int half) { return permute(pair, 0, half == 0 ? 0x1010 : 0x3232); }
__device__ inline u32 opaque(u32 value) { return value; }
__device__ inline u32 inclusive_scan(u32 value) { return running_total(value); }
__device__ inline uint2 inclusive_scan(uint2 values) { return {running_total(values.x), running_total(values.y)}; }
__device__ inline float fast_exp2(float value) { return exp2f(value); }

__device__ inline u32 byte_of(u32 value, int index) { return (value >> (8 * index)) & 0xFFU; }

__device__ inline u32 dot_bytes(u32 a, u32 b, u32 c) {
#pragma unroll
  for (int i = 0; i < 4; ++i) c += byte_of(a, i) * byte_of(b, i);
  return c;
}

__device__ inline u32 dot_halves(u32 halves, u32 bytes, int pair, u32 c) {
  return c + ((halves & 0xFFFFU) * byte_of(bytes, 2 * pair)) + ((halves >> 16U) * byte_of(bytes, (2 * pair) + 1));
}

__device__ inline u32 narrow(float value, DType dtype) {
  if (dtype != DType::kBFloat16) return __half_as_ushort(__float2half_rn(value));
#ifdef HALFWEIGHT_HIP
  return hip_bfloat16(value).data;
#else
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#endif
}

__device__ inline u32 pack_halves(float low, float high, DType dtype) {
#ifndef HALFWEIGHT_HIP  // One instruction, where two conversions would each take a slower pipe.
  if (dtype == DType::kBFloat16) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | (u32{pair.y} << 16U);
  }
#endif
  return narrow(low, dtype) | (narrow(high, dtype) << 16U);
}

template <DType T>
__device__ inline u32 fma_pair(u32 a, u32 b, u32 c) {
  const float2 x = widen_pair<T>(a);
  const float2 y = widen_pair<T>(b);
  const float2 z = widen_pair<T>(c);
  return pack_halves(fmaf(x.x, y.x, z.x), fmaf(x.y, y.y, z.y), T);
}

template <typename T>
__device__ inline T load_result(const T* from) {
#ifdef HALFWEIGHT_HIP
  return *from;
#else
  return __ldcg(from);
#endif
}

__device__ inline void load_fragment(Fragment& to, u32 first) {
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = shared_at<u32>(first + (i * kBankBytes) + (lane_index() * sizeof(u32)));
}

__device__ inline void store_half_if(u32 address, u32 value, u32 condition) {
  if (condition != 0) shared_at<std::uint16_t>(address) = value;
}

__device__ inline u32 take_half_if(u32 address, u32 condition) {
  const u32 value = condition != 0 ? shared_at<std::uint16_t>(address) : 0;
  store_half_if(address, 0, condition);
  return value;
}

/// Here `threads` must be the whole block.
__device__ inline void sync_named(int /*barrier*/, int /*threads*/) { __syncthreads(); }
__device__ inline void fence_bulk_copies() {}

}  // namespace halfweight::gpu
