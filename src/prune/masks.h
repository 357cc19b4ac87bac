// The pruning rules. Each zeroes, in every group of weights, the share `sparsity` (rounded down to whole weights) with
// the least scores. Among equal scores, zeros go first and then the earlier weight, so counts are exact and results
// repeat. Each returns how many of the weights are zero afterwards.
#pragma once

#include <cstdint>
#include <span>
#include <variant>
#include <vector>

#include "halfweight/prune.h"
#include "prune/block_weights.h"

namespace halfweight {

/// A share of each of the rule's own groups, or a pattern, whose groups take their place. Where a row does not end with
/// a whole one of those, the rest keeps as many weights as a whole one would.
using Sparsity = std::variant<double, Pattern>;

/// Refuses a share or a pattern that is out of range.
Sparsity checked_sparsity(const PruneOptions& options);

/// A group is a matrix, and a score is a magnitude.
std::int64_t prune_by_magnitude(std::span<StoredMatrix> matrices, Sparsity sparsity);

/// Wanda (Sun et al., arXiv 2306.11695). A group is a row, and a score is a magnitude times the norm of its input
/// channel. `input_squares` holds each channel's sum of squares.
std::int64_t prune_by_wanda(StoredMatrix& matrix, std::span<const double> input_squares, Sparsity sparsity);

/// RIA (Zhang et al., "Plug-and-Play", ICLR 2024). A group is a matrix, and a score is a magnitude's share of its row
/// plus its share of its column, times the root of the norm of its input channel. `taps` holds the sums of squares
/// for each operation.
std::int64_t prune_by_ria(std::span<StoredMatrix> matrices, std::span<const std::vector<double>> taps,
                          Sparsity sparsity);

}  // namespace halfweight
