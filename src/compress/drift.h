// Lets a block's last matrix take back the error of all the quantizing before it.
//
// The residual stream of the quantized model drifts from that of the source, and a part of that drift can be predicted
// from the MLP's activations. The down matrix adds to the stream, so it can subtract that part: its target weights are
// the source's plus a ridge regression of the drift on its input. The idea of fitting a layer to the source's own
// activations is that of GPTAQ (Li et al., arXiv 2504.02692) and QEP (Arai and Ichikawa, arXiv 2504.09629).
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backend/pruning.h"
#include "model/plan.h"

namespace halfweight {

/// The matrix of a block that can take back drift. A mixture has none, nor has an MLP with a norm after it.
std::optional<MatrixId> drift_corrector(const Block& block);

/// What to add to that matrix's weights, row-major. `hessian` and `drift` hold sums over the same `tokens`. The result
/// is empty if the drift is not finite.
std::vector<float> drift_correction(pruning::Workbench& workbench, const pruning::Hessian& hessian,
                                    const pruning::ErrorSums& drift, std::int64_t tokens);

}  // namespace halfweight
