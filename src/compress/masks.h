// The pruning methods that only choose a mask. In every comparison group, each zeroes the share `sparsity` with the
// least scores. Among equal scores, zeros go first and then the earlier weight, so counts are exact and results repeat.
// Each returns how many of the weights are zero afterwards. `input_squares` holds each input channel's sum of squares.
#pragma once

#include <cstdint>
#include <span>

#include "compress/block_weights.h"
#include "compress/selection.h"

namespace halfweight {

/// Compares all weights of the matrix by their magnitude.
std::int64_t prune_by_magnitude(StoredMatrix& matrix, Sparsity sparsity);

/// Wanda (Sun et al., arXiv 2306.11695). Compares the weights of each row by magnitude times input norm.
std::int64_t prune_by_wanda(StoredMatrix& matrix, std::span<const double> input_squares, Sparsity sparsity);

/// RIA (Zhang et al., "Plug-and-Play", ICLR 2024). Compares all weights of the matrix. A weight's score is its share of
/// its row's magnitude plus its share of its column's, times the square root of the norm of its input channel.
std::int64_t prune_by_ria(StoredMatrix& matrix, std::span<const double> input_squares, Sparsity sparsity);

}  // namespace halfweight
