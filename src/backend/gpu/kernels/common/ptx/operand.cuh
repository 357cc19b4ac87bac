// The operands of a warpgroup's multiplication: a in the registers of its four warps, and b in shared memory.
#pragma once

#include "backend/gpu/kernels/common/ptx/mma.cuh"

namespace halfweight::gpu {

inline constexpr int kWarpgroupSize = 4 * kWarpSize;
/// A B operand lies in shared memory as rows of this many bytes, swizzled in groups of eight rows.
inline constexpr int kSwizzleBytes = 128;
inline constexpr int kSwizzleGroupBytes = 8 * kSwizzleBytes;

/// The offset of one of a row's eight pieces of 16 bytes, from a multiple of `kSwizzleGroupBytes`.
__device__ inline u32 swizzled(int row, int piece) { return (row * kSwizzleBytes) + ((piece ^ (row & 7)) * 16); }

enum class Operand : std::uint8_t {
  /// a is 64 x 16, and rows in shared memory are b's columns.
  kPlain,
  /// Rows in shared memory are b's rows.
  kTransposed,
  /// a is the slots of a 2:4 matrix of 64 x 32. Their positions are in the first two of every four lanes,
  kFirstSparse,
  /// or in the other two.
  kSecondSparse,
};

}  // namespace halfweight::gpu
