#pragma once

#include "backend/gpu/kernels/gemm/packed_matrix.h"

namespace halfweight::gpu {

/// Writes `rows` rows of the matrix, from `first_row` on, to `out` as [row][pitch]. `first_row` starts a tile.
/// The padding columns are arbitrary.
void launch_expand(const PackedMatrix& matrix, int first_row, int rows, Half* out, cudaStream_t stream);

}  // namespace halfweight::gpu
