// Generated weights with the shapes of real models, for benchmarks. They are the same on every run.
// The embedding and the head are dense, and no token ends the text.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "halfweight/synthetic.h"
#include "model/plan.h"

namespace halfweight {

/// The names that `SyntheticModel::shape` takes. Other sizes may follow one, as in "qwen3-8b:layers=4,ffn=9728".
std::vector<std::string> synthetic_shapes();

/// "wanda", "independent", "2:4", "patchy" or "tiny".
std::string_view name_of(SyntheticMask mask);
/// Throws `InvalidArgument` for any other name.
SyntheticMask synthetic_mask(const std::string& name);

/// A shape's `config.json`.
std::string synthetic_config(const std::string& shape);

struct SyntheticMatrix {
  PlannedMatrix planned;
  std::shared_ptr<const TensorSource> tensors;
};

/// One matrix like those of a synthetic model's blocks. It can be read as either 16-bit type.
SyntheticMatrix synthetic_matrix(int rows, int columns, double sparsity, SyntheticMask mask = SyntheticMask::kWanda);

}  // namespace halfweight
