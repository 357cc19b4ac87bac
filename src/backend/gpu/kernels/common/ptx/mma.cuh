// Tensor-core instructions of one warp.
#pragma once

#include "backend/gpu/kernels/common/ptx/bits.cuh"

namespace halfweight::gpu {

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

/// d (16 x 8) += a b, where a is the slots of a 2:4 matrix of 16 x 32. Their positions are in the first two of every
/// four lanes if `Pair` is 0, else in the other two.
template <DType T, int Pair>
__device__ inline void sparse_mma(float* d, const Fragment& a, const Fragment& b, u32 positions) {
#define HALFWEIGHT_MMA(type)                                                                                    \
  asm("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." type "." type                               \
      ".f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9,%10,%11},{%0,%1,%2,%3},%12,%13;"                                 \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                          \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(positions), \
        "n"(Pair))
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

/// The same for two matrices.
__device__ inline void load_matrices(u32& first, u32& second, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1},[%2];" : "=r"(first), "=r"(second) : "r"(row));
}

/// Loads a fragment that lies as [register][lane].
__device__ inline void load_fragment(Fragment& to, u32 first) { load_matrices(to, first + (lane_index() * 16)); }

/// Transposes an 8 x 8 matrix of 16-bit values across the warp.
__device__ inline u32 transpose(u32 matrix) {
  u32 result;
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0,%1;" : "=r"(result) : "r"(matrix));
  return result;
}

}  // namespace halfweight::gpu
