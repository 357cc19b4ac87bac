#include "backend/cpu/weights.h"

namespace halfweight::cpu {

Weights load_weights(const Plan& plan, const TensorSource& tensors, const Progress& progress) {
  std::int64_t total = 0;
  std::int64_t expected_bytes = 0;
  for (const PlannedMatrix& planned : plan.matrices) {
    if (plan.can_share(planned)) continue;
    total += planned.weights();
    // A quantized matrix counts as dense: some checkpoints store it transposed, where a few rows cost as much as all.
    const std::int64_t nonzeros = planned.quantization ? planned.weights()
                                                       : estimate_nonzeros(planned.rows(), planned.columns,
                                                                           reader_of(planned, tensors, plan.dtype));
    expected_bytes += packed_bytes(planned, nonzeros, plan.dtype);
  }
  require_weight_memory(expected_bytes);

  Weights weights;
  Footprint& footprint = weights.footprint;
  for (const Norm& norm : plan.norms) footprint.weight_bytes += weights.norms.emplace_back(norm, tensors).bytes();
  footprint.step_weight_bytes = footprint.weight_bytes;
  std::int64_t done = 0;
  for (const PlannedMatrix& planned : plan.matrices) {
    const bool shared = plan.can_share(planned);
    LoadedMatrix& loaded = weights.matrices.emplace_back(LoadedMatrix{.bias = planned.read_bias(tensors)});
    loaded.packed = shared ? weights.matrices[*planned.tied_to].packed
                           : std::make_shared<Matrix>(load_matrix(planned, tensors, plan.dtype));
    const std::int64_t bytes = loaded.packed->bytes() + (std::ssize(loaded.bias) * std::int64_t{sizeof(float)});
    footprint.step_weight_bytes += footprint.matrix_bytes.emplace_back(planned.is_table() ? 0 : bytes);
    if (shared) continue;
    footprint.weight_bytes += bytes;
    done += planned.weights();
    if (progress) progress("Loading weights", done, total);
  }
  return weights;
}

}  // namespace halfweight::cpu
