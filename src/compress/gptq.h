// GPTQ (Frantar et al., arXiv 2210.17323), for any device. It is SparseGPT's sweep, with rounding in place of pruning.
//
// Columns are rounded in activation order: those with the largest inputs come first, while many others are left to
// compensate for their errors. Every group's grid is fixed before the sweep, so a group stays consecutive columns of
// the model, and the order leaves no trace in the checkpoint.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "compress/reconstruction.h"
#include "format/quantized.h"

namespace halfweight {

/// Damping by `share` of a usual entry of a Hessian's diagonal, which is `squares`.
Damping damping_of_usual_entry(std::vector<double> squares, double share);

/// Puts the Hessian into activation order, and factorizes it.
Factorized factorize_for_gptq(pruning::Hessian& hessian);

/// Sets `matrix.quantized`, and replaces the matrix's weights with the values that those levels stand for. Zeros stay
/// zero. `quantization` is from `choose_quantization`. `tick` is called after each band, and may throw to cancel.
/// Unless `correction` is empty, it aims at the weights plus those values, and leaves them in another order. Returns
/// how many of the weights are zero afterwards.
std::int64_t quantize_by_gptq(StoredMatrix& matrix, const Factorized& factorized,
                              const format::Quantization& quantization, const std::function<void()>& tick,
                              std::span<float> correction = {});

}  // namespace halfweight
