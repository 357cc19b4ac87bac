#pragma once

#include "backend/gpu/kernels/common/ptx/box_store.cuh"
#include "backend/gpu/kernels/gemm/packed_matrix.h"

namespace halfweight::gpu {

/// Asks L2 for one of `parts` of a stack's index of tiles. Which entries a step needs is not known until it is routed,
/// but memory is idle meanwhile, so a kernel's blocks fetch them all.
__device__ inline void prefetch_index(const TileView& stack, u32 part, u32 parts) {
  const u32 pieces = stack.tile_rows * stack.tiles_per_row * sizeof(u32) / sizeof(uint4);
  const u32 each = ceil_div(pieces, parts);
  const u32 first = each * part;
  if (stack.stride != 0 || first >= pieces) return;
  prefetch_bulk(reinterpret_cast<const uint4*>(stack.starts) + first, min(each, pieces - first) * u32{sizeof(uint4)});
}

}  // namespace halfweight::gpu
