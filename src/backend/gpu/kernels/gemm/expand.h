// The kernels that prepare a matrix of any codec for FP8 GEMMs. They take its weights as `launch_expand` gives them.
#pragma once

#include "backend/gpu/kernels/gemm/packed_matrix.h"

namespace halfweight::gpu {

/// Raises each row's entry to the `Fp8Scale::magnitude` of its largest weight. `largest` is padded to whole tiles.
void launch_largest_weights(const PackedMatrix& matrix, std::uint32_t* largest, Stream stream);

/// Rounds the matrix to FP8 tiles without records. `row_scales` are values of `Fp8Scale`, padded to whole tiles.
void launch_expand_to_fp8(const PackedMatrix& matrix, const float* row_scales, std::uint8_t* tiles, Stream stream);

}  // namespace halfweight::gpu
