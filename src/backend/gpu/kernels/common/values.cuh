// 16-bit values in registers, and shared memory by 32-bit address.
#pragma once

#ifdef HALFWEIGHT_HIP
#include <hip/hip_fp16.h>
#else
#include <cuda_fp16.h>
#endif

#include "backend/gpu/kernels/common/lanes.cuh"
#include "halfweight/options.h"

namespace halfweight::gpu {

/// A lane's part of a 16 x 16 operand: rows 0-7 and 8-15 of columns 0-7, then of columns 8-15.
using Fragment = u32[4];

__device__ inline float widen_half(std::uint16_t value, DType dtype) {
  return dtype == DType::kBFloat16 ? __uint_as_float(u32{value} << 16U) : __half2float(__ushort_as_half(value));
}

template <DType T>
__device__ inline float2 widen_pair(u32 pair) {
  if constexpr (T == DType::kBFloat16) return {__uint_as_float(pair << 16U), __uint_as_float(pair & 0xFFFF0000U)};
  return {widen_half(pair & 0xFFFFU, T), widen_half(pair >> 16U, T)};
}

/// The width of shared memory: one word in each of its banks.
inline constexpr int kBankBytes = 128;

#ifdef HALFWEIGHT_HIP
using SharedByte = __attribute__((address_space(3))) char;

__device__ inline u32 shared_address(const void* pointer) {
  return static_cast<u32>(reinterpret_cast<std::uintptr_t>((const SharedByte*)pointer));
}

template <typename T>
__device__ inline T& shared_at(u32 address) {
  return *(T*)reinterpret_cast<SharedByte*>(std::uintptr_t{address});
}
#else
__device__ inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <typename T>
__device__ inline T& shared_at(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}
#endif

}  // namespace halfweight::gpu
