#pragma once

#include <span>
#include <vector>

#include "engine/loading.h"
#include "eval/windows.h"

namespace halfweight::eval {

/// What a model expects at one position.
struct Prediction {
  /// The log-probability of the token that follows in the text.
  float logprob = 0;
  /// Subtracting this from the logits gives log-probabilities.
  float log_sum = 0;
  Token likeliest = 0;
};

/// The predictions of one step, and a row of logits for each.
struct Predictions {
  std::vector<Prediction> positions;
  std::span<const float> logits;
};

/// The positions of a window that one step computes.
struct Chunk {
  int first = 0;
  int end = 0;
};

/// A loaded model that gives its whole distribution at each scored position of a window. It drives the back end
/// directly, since an engine would sort the vocabulary at each position to report that much.
class Predictor {
 public:
  /// `options.max_model_len` is the longest window.
  Predictor(const ModelSource& source, const EngineOptions& options, const Progress& progress);

  [[nodiscard]] const EngineInfo& info() const { return model_.info; }
  /// Cuts a window into steps. The cuts depend only on the device, `max_num_seqs` and `max_num_batched_tokens`.
  [[nodiscard]] std::vector<Chunk> chunks(const Window& window) const;
  /// Takes a window's chunks in order. The logits are valid until the next call.
  Predictions predict(const Window& window, Chunk chunk);

 private:
  LoadedModel model_;
  std::vector<int> pages_;
};

}  // namespace halfweight::eval
