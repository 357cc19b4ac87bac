// A warpgroup's multiplication. On Ampere, each warp does its 16 rows of a `wgmma` by itself, at once, on `mma.sync`.
#pragma once

#ifndef HALFWEIGHT_AMPERE
#include "backend/gpu/kernels/common/ptx/wgmma.cuh"
#else
#include "backend/gpu/kernels/common/ptx/operand.cuh"

namespace halfweight::gpu {

struct SwizzledOperand {
  u32 rows;
  int first_piece;

  __device__ u32 at(int row, int piece) const { return rows + swizzled(row, first_piece + piece); }
};

__device__ inline SwizzledOperand swizzled_operand(u32 address, int offset) {
  return {address + (offset / kSwizzleBytes * kSwizzleBytes), offset % kSwizzleBytes / 16};
}

template <DType T, int N, Operand Kind = Operand::kPlain>
__device__ inline void wgmma(float* d, const Fragment& a, SwizzledOperand b, u32 positions = 0) {
  const int lane = lane_index();
  Fragment loaded;
  if constexpr (Kind == Operand::kFirstSparse || Kind == Operand::kSecondSparse) {
#pragma unroll
    for (int n = 0; n < N; n += 8) {
      load_matrices(loaded, b.at(lane % 8, lane / 8) + (n * kSwizzleBytes));
      sparse_mma<T, Kind == Operand::kSecondSparse ? 1 : 0>(d + (n / 2), a, loaded, positions);
    }
  } else if constexpr (N == 8) {
    load_matrices(loaded[0], loaded[1], b.at(lane % 8, lane / 8 % 2));
    mma<T>(d, a, loaded[0], loaded[1]);
  } else {
#pragma unroll
    for (int n = 0; n < N; n += 16) {
      if constexpr (Kind == Operand::kTransposed) {
        load_matrices_transposed(loaded, b.at(lane % 16, (n / 8) + (lane / 16)));
      } else {
        load_matrices(loaded, b.at((lane % 8) + (lane / 16 * 8), lane / 8 % 2) + (n * kSwizzleBytes));
      }
      mma<T>(d + (n / 2), a, loaded[0], loaded[1]);
      mma<T>(d + (n / 2) + 4, a, loaded[2], loaded[3]);
    }
  }
}

// On Ampere these do nothing: no multiplication is asynchronous, and registers cannot move between warps.
__device__ inline void begin_wgmmas() {}
__device__ inline void commit_wgmmas() {}
template <int Pending>
__device__ inline void await_wgmmas() {}
template <int Count>
__device__ inline void pin(float (& /*values*/)[Count]) {}
template <int Registers>
__device__ inline void shrink_registers() {}
template <int Registers>
__device__ inline void grow_registers() {}

}  // namespace halfweight::gpu
#endif
