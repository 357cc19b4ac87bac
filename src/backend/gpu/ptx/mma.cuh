// Tensor-core instructions of one warp.
#pragma once

#include "backend/gpu/ptx/bits.cuh"

namespace halfweight::gpu {

/// A lane's part of a 16 x 16 operand: rows 0-7 and 8-15 of columns 0-7, then of columns 8-15.
using Fragment = u32[4];

/// d (16 x 8) += a (16 x 16) b (16 x 8).
template <DType T>
__device__ inline void mma(float* d, const Fragment& a, u32 b0, u32 b1) {
#define HALFWEIGHT_MMA(type)                                                                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                                 \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (T == DType::kBFloat16) {
    HALFWEIGHT_MMA("bf16");
  } else {
    HALFWEIGHT_MMA("f16");
  }
#undef HALFWEIGHT_MMA
}

/// Loads four 8 x 8 matrices. Lane i gives the shared address of row i % 8 of matrix i / 8.
__device__ inline void load_matrices(Fragment& to, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3},[%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row));
}

__device__ inline void load_matrices_transposed(Fragment& to, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3},[%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row));
}

__device__ inline void store_matrices(u32 row, const Fragment& from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0],{%1,%2,%3,%4};" ::"r"(row), "r"(from[0]), "r"(from[1]),
               "r"(from[2]), "r"(from[3])
               : "memory");
}

/// Transposes an 8 x 8 matrix of 16-bit values across the warp.
__device__ inline u32 transpose(u32 matrix) {
  u32 result;
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0,%1;" : "=r"(result) : "r"(matrix));
  return result;
}

}  // namespace halfweight::gpu
