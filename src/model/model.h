#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "halfweight/options.h"
#include "halfweight/request.h"
#include "model/plan.h"

namespace halfweight {

/// A model that is ready to load: every tensor that its plan names exists and has the right shape.
struct Model {
  /// The config's `model_type`.
  std::string family;
  Plan plan;
  std::shared_ptr<const TensorSource> tensors;
  int max_positions = 0;
  /// From `generation_config.json` and `config.json`.
  std::vector<Token> eos_token_ids;
  std::vector<std::string> notices;
  std::optional<Token> bos_token_id;
};

/// For a folder, `tensors` is a `Checkpoint`. No weight is read yet, so a value that is not finite is refused later.
Model open_model(const ModelSource& source, DType dtype);

/// Refuses a share of zeros that is not from 0 to 1.
void check_sparsity(double sparsity);

}  // namespace halfweight
