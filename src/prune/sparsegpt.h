// SparseGPT (Frantar and Alistarh, arXiv 2301.00774), for any device.
#pragma once

#include <cstdint>
#include <functional>

#include "backend/pruning.h"
#include "prune/block_weights.h"
#include "prune/selection.h"

namespace halfweight {

/// Damps a Hessian whose sums are finite by 1% of its mean diagonal, and factorizes it. Where rounding has left it
/// indefinite even so, it is damped further until that succeeds, and the result is false.
bool damp_and_factorize(pruning::Hessian& hessian);

/// Drops the share `sparsity` of each band of columns, and updates the weights that stay; in the matrix's stored type,
/// those are finite and not zero. Zeros stay zero. `tick` is called after each band, and may throw to cancel.
/// Returns how many of the weights are zero afterwards.
std::int64_t prune_by_sparsegpt(StoredMatrix& matrix, pruning::Hessian& factorized, Sparsity sparsity,
                                const std::function<void()>& tick);

}  // namespace halfweight
