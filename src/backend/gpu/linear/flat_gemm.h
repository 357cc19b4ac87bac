#pragma once

#include "backend/gpu/linear/packed_matrix.h"
#include "backend/gpu/linear/product.h"

namespace halfweight::gpu {

StreamK split_flat(const PackedMatrix& matrix, int tokens);

/// Multiplies `x`, [token][pitch], by the matrix, decoding it on the way. `partials` holds `split.floats()`.
void launch_flat(const PackedMatrix& matrix, const Half* x, int tokens, const StreamK& split, float* partials,
                 cudaStream_t stream);

}  // namespace halfweight::gpu
