// Gradual pruning by the alternating direction method of multipliers (Boza, arXiv 2401.02938), for any device.
// backend/pruning_admm.h has the equations.
#pragma once

#include <cstdint>
#include <functional>

#include "compress/reconstruction.h"
#include "compress/selection.h"

namespace halfweight {

/// Damps the Hessian, adds ADMM's penalty, and replaces it with its inverse.
Factorized invert_for_admm(pruning::Hessian& hessian);

/// Drops the share `sparsity` of the matrix, and updates the weights that stay; in the matrix's stored type, those are
/// finite and not zero. Zeros stay zero. `tick` is called after each iteration, and may throw to cancel. Returns how
/// many of the weights are zero afterwards.
std::int64_t prune_by_admm(StoredMatrix& matrix, const Factorized& inverted, Sparsity sparsity,
                           const std::function<void()>& tick);

}  // namespace halfweight
