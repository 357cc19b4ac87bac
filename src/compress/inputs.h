// Measures the inputs of a block's matrices, for the methods that weigh a weight by its input.
//
// Each expert is measured on the tokens that the router sends to it. Those may be few or none, so its sums also get a
// prior that counts as a fixed number of tokens: it decides for an expert that is never reached, and fades as the
// expert's own tokens grow in number. For gate and up, the prior is the average token of the whole layer, since all
// experts read the same channels. The channels that down reads are the expert's own, so their prior is that they are
// independent and equally large, which alone would rank weights by magnitude.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "compress/block_weights.h"
#include "compress/calibration.h"

namespace halfweight {

/// How many tokens the two priors count as. On a layer of granite-3.1-1b-a400m, these gave about the least error on
/// other text, for experts with from 8 to 900 tokens. An expert with fewer than the second is called seldom reached.
inline constexpr int kLayerPriorTokens = 2048;
inline constexpr int kFlatPriorTokens = 64;

struct BlockJob {
  BlockWeights* weights = nullptr;
  /// Holds the block's input. It is null for magnitude pruning.
  Calibration* calibration = nullptr;
  /// The most bytes that the experts' Hessians may take. Experts beyond that wait for another pass over the tokens.
  /// Those that are changed at once may take as much again.
  std::int64_t hessian_bytes = 0;
  /// Called after each batch of the first pass.
  Tick step;
  /// Called now and then during other long work, from any thread. Both may throw to cancel.
  Tick poll;
  /// A matrix that `change_by_hessians` leaves for `change_by_drift`.
  std::optional<MatrixId> postponed;
};

/// Both call `change` for each input of the block's compressible matrices, with its statistics and the matrices that
/// read it, such as q, k and v. As in the papers, all inputs are those of the unchanged block. The first gives each
/// channel's sum of squares. The second changes small experts on several threads at once. They return how many tokens
/// each of the block's experts got.
std::vector<std::int64_t> change_by_squares(
    const BlockJob& job, const std::function<void(std::span<const double>, std::span<StoredMatrix>)>& change);
std::vector<std::int64_t> change_by_hessians(
    const BlockJob& job, const std::function<void(pruning::Hessian&, std::span<StoredMatrix>)>& change);

/// Calls `change` for the postponed matrix, with its input in the block as that is now, and with what the block's
/// output lacks of the unchanged model's.
void change_by_drift(const BlockJob& job,
                     const std::function<void(pruning::Hessian&, const pruning::ErrorSums&, StoredMatrix&)>& change);

}  // namespace halfweight
