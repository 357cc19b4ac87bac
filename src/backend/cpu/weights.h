#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/matrix.h"
#include "backend/cpu/norm.h"

namespace halfweight::cpu {

struct LoadedMatrix {
  /// A tied embedding and head point to one matrix, unless the head is quantized.
  std::shared_ptr<const Matrix> packed;
  std::vector<float> bias;
};

/// An entry for each of the plan's matrices and norms.
struct Weights {
  std::vector<LoadedMatrix> matrices;
  std::vector<Normalizer> norms;
  /// The sizes of the weights. `page_bytes` is left for the caller to set.
  Footprint footprint;
};

/// Refuses weights that will not fit in the free memory before it packs any.
Weights load_weights(const Plan& plan, const TensorSource& tensors, const Progress& progress);

}  // namespace halfweight::cpu
