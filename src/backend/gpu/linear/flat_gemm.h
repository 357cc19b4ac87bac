#pragma once

#include "backend/gpu/linear/packed_matrix.h"
#include "backend/gpu/linear/product.h"

namespace halfweight::gpu {

/// What one block of the flat kernel accumulates at once.
struct FlatTile {
  int tokens = 0;
  /// Warpgroups, of 64 matrix rows each.
  int groups = 0;

  /// Too few tokens for a tensor core's narrow side: the tile is multiplied on CUDA cores.
  [[nodiscard]] constexpr bool is_gemv() const { return tokens < 8; }
  constexpr bool operator==(const FlatTile&) const = default;
};

/// The tile for a product, with at least `least_tokens` tokens: 1 allows a GEMV, and 8 is the flat GEMM's padding.
FlatTile choose_tile(const PackedMatrix& matrix, int tokens, int least_tokens);
StreamK split_flat(const PackedMatrix& matrix, int tokens, FlatTile tile);

/// Multiplies `x`, [token][pitch], by the matrix, decoding it on the way. `partials` holds `split.floats()`.
void launch_flat(const PackedMatrix& matrix, const Half* x, int tokens, const StreamK& split, float* partials,
                 cudaStream_t stream);

}  // namespace halfweight::gpu
