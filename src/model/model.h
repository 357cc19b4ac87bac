#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "halfweight/options.h"
#include "halfweight/request.h"
#include "model/plan.h"

namespace halfweight {

class Checkpoint;
struct Decoder;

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
  /// Whether the checkpoint says that its FP8 matrices take FP8 inputs.
  bool declares_fp8_activations = false;
};

/// A model from a folder, for the tools that also copy its files. `checkpoint` is its `tensors`.
struct CheckpointModel {
  Model model;
  std::shared_ptr<const Checkpoint> checkpoint;
  /// What the plan was made from, except that its layouts of experts start with the published one.
  std::shared_ptr<const Decoder> decoder;
};

/// Builds a model in memory, for a `ModelSource` that does not name a folder.
struct ModelGenerator {
  std::function<Model(DType)> open;
};

/// These check names, shapes and types, but read no weights. A value that is not finite is refused when it is read.
CheckpointModel open_checkpoint(const std::filesystem::path& folder, DType dtype);
Model open_model(const ModelSource& source, DType dtype);
/// Opens the model in `options.dtype`, and gives its plan the storage, activations and cache that the options ask for.
/// A model whose RoPE changes with the length of the context gets the RoPE for `options.max_model_len`.
Model open_model(const ModelSource& source, const EngineOptions& options);

/// The linear modules that a checkpoint holds and its plan does not use, such as those of an image encoder.
std::vector<std::string> unplanned_modules(const CheckpointModel& source);

}  // namespace halfweight
