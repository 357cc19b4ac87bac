// The pruning rules that only choose a mask. Each zeroes, in every group of weights, the share `sparsity` with the
// least scores. Among equal scores, zeros go first and then the earlier weight, so counts are exact and results repeat.
// Each returns how many of the weights are zero afterwards. `input_squares` holds each input channel's sum of squares.
#pragma once

#include <cstdint>
#include <span>

#include "prune/block_weights.h"
#include "prune/selection.h"

namespace halfweight {

/// A group is a matrix, and a score is a magnitude.
std::int64_t prune_by_magnitude(StoredMatrix& matrix, Sparsity sparsity);

/// Wanda (Sun et al., arXiv 2306.11695). A group is a row, and a score is a magnitude times the norm of its input
/// channel.
std::int64_t prune_by_wanda(StoredMatrix& matrix, std::span<const double> input_squares, Sparsity sparsity);

/// RIA (Zhang et al., "Plug-and-Play", ICLR 2024). A group is a matrix, and a score is a magnitude's share of its row
/// plus its share of its column, times the root of the norm of its input channel.
std::int64_t prune_by_ria(StoredMatrix& matrix, std::span<const double> input_squares, Sparsity sparsity);

}  // namespace halfweight
