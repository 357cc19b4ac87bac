// SparseGPT (Frantar and Alistarh, arXiv 2301.00774), for any device.
#pragma once

#include <cstdint>
#include <functional>

#include "compress/reconstruction.h"
#include "compress/selection.h"

namespace halfweight {

Factorized factorize_for_sparsegpt(pruning::Hessian& hessian);

/// Drops the share `sparsity` of each band of columns, and updates the weights that stay; in the matrix's stored type,
/// those are finite and not zero. Zeros stay zero. `tick` is called after each band, and may throw to cancel.
/// Returns how many of the weights are zero afterwards.
std::int64_t prune_by_sparsegpt(StoredMatrix& matrix, const Factorized& factorized, Sparsity sparsity,
                                const std::function<void()>& tick);

}  // namespace halfweight
