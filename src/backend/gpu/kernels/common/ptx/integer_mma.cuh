// A warp's tensor-core instructions for integers. In each, lane 4g + t holds part t of rows g and g + 8 of `a` and of
// column g of `b`. Of the result it holds columns 2t and 2t + 1, first of row g and then of row g + 8.
#pragma once

#include "backend/gpu/kernels/common/lanes.cuh"

namespace halfweight::gpu {

/// d (16 x 8) += the count of the bits that are set both in a row of a (16 x 128) and in a column of b (128 x 8).
__device__ inline void count_common_bits(u32 (&d)[4], uint2 a, u32 b) {
  asm("mma.sync.aligned.m16n8k128.row.col.s32.b1.b1.s32.and.popc {%0,%1,%2,%3},{%4,%5},{%6},{%0,%1,%2,%3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a.x), "r"(a.y), "r"(b));
}

/// d (16 x 8) += a (16 x 16) b (16 x 8), for unsigned bytes.
__device__ inline void multiply_bytes(u32 (&d)[4], uint2 a, u32 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.u8.u8.s32 {%0,%1,%2,%3},{%4,%5},{%6},{%0,%1,%2,%3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a.x), "r"(a.y), "r"(b));
}

}  // namespace halfweight::gpu
