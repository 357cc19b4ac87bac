// The pruning rules. Each zeroes, in every group of weights, the share `sparsity` (rounded down to whole weights) with
// the least scores. Among equal scores, zeros go first and then the earlier weight, so counts are exact and results
// repeat. Each returns how many of the weights are zero afterwards.
#pragma once

#include <cstdint>
#include <span>

#include "prune/block_weights.h"

namespace halfweight {

/// A group is a matrix, and a score is a magnitude.
std::int64_t prune_by_magnitude(std::span<StoredMatrix> matrices, double sparsity);

/// Wanda (Sun et al., arXiv 2306.11695). A group is a row, and a score is a magnitude times the norm of its input
/// channel. `input_squares` holds each channel's sum of squares.
std::int64_t prune_by_wanda(StoredMatrix& matrix, std::span<const double> input_squares, double sparsity);

}  // namespace halfweight
