#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/matrix.h"
#include "backend/cpu/norm.h"

namespace halfweight::cpu {

/// What one operation reads.
struct OperationWeights {
  /// A tied embedding and head share theirs, unless the head is quantized.
  std::shared_ptr<const Matrix> matrix;
  /// An `Embed`'s table of positions, or null.
  std::unique_ptr<const Matrix> positions;
  std::vector<float> bias;
  Normalizer norm;
  Normalizer query_norm;
  Normalizer key_norm;
};

struct Weights {
  /// In the plan's order.
  std::vector<OperationWeights> operations;
  std::int64_t bytes = 0;
  /// Without the embedding's tables, unless one is the head too.
  std::int64_t step_bytes = 0;
  /// Each operation's part of that.
  std::vector<std::int64_t> operation_bytes;
};

/// Refuses weights that will not fit in the free memory before it packs any.
Weights load_weights(const Plan& plan, const TensorSource& tensors, Storage storage, const Progress& progress);

}  // namespace halfweight::cpu
