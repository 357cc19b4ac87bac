#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "halfweight/engine.h"

namespace halfweight {

/// The window of the pruning papers, in tokens.
inline constexpr int kEvalWindow = 2048;

struct EvalOptions {
  /// The tokens in each window. 0 is `kEvalWindow`, or less if the context or the whole text is shorter.
  int window = 0;
  /// If not 0, only this many windows from the start of the text are scored.
  int max_windows = 0;
};

struct EvalReport {
  Device device = Device::kCpu;
  /// e to the mean negative log-probability of the scored tokens.
  double perplexity = 0;
  /// The tokens that were scored: all but the first of each window.
  std::int64_t tokens = 0;
  int windows = 0;
  /// The length of the longest.
  int window = 0;
  /// The time spent on scoring, without loading.
  double seconds = 0;
  /// One line for each thing that the user should be told.
  std::vector<std::string> notices;
};

/// Perplexity by the protocol of the pruning papers: the text is cut into windows that do not overlap, the tail is
/// dropped, and each window is scored with no earlier context. Only one step's logits are held at a time.
EvalReport evaluate(const ModelSource& source, std::span<const Token> tokens, const EvalOptions& options = {},
                    const EngineOptions& engine_options = {}, const Progress& progress = {});

/// Scores windows of two tokens or more on an idle engine. A window may fill the whole context.
EvalReport evaluate(Engine& engine, std::span<const std::vector<Token>> windows, const Progress& progress = {});

}  // namespace halfweight
