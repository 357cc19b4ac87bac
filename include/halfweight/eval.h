#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "halfweight/engine.h"

namespace halfweight {

/// The window length, in tokens, at which the pruning papers measure perplexity.
inline constexpr int kEvalWindow = 2048;

/// A part of the text to score.
struct Passage {
  std::vector<Token> tokens;
  /// If set, the passage is a window by itself, cut short if it is too long, and the tokens before this index are only
  /// context, as a chat's prompt is. If unset, the passage is running text, which is joined with that of the other
  /// passages and cut into windows that do not overlap. The tail that fills no window is dropped.
  std::optional<int> first_scored;
  /// A label for the sort of text. `compare` reports figures for each label.
  std::string kind = "prose";
};

/// A text that is read a passage at a time, so that memory does not grow with its length.
struct EvalText {
  /// Returns the next passage, or nothing at the end. It is called on the caller's thread.
  std::function<std::optional<Passage>()> next;
  /// About how many tokens will be scored, which `Progress` is given as its total. 0 if that is not known.
  std::int64_t expected_tokens = 0;
};

/// Wraps passages that are already in memory.
EvalText text_of(std::vector<Passage> passages);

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
  /// The number of scored tokens. The first token of a window is never scored.
  std::int64_t tokens = 0;
  int windows = 0;
  /// The length of the longest window.
  int window = 0;
  /// The time spent on scoring, without loading.
  double seconds = 0;
  /// One line for each thing that the user should be told.
  std::vector<std::string> notices;
};

/// Measures perplexity as the pruning papers do: the text is cut into windows that do not overlap, the tail is dropped,
/// and each window is scored with no earlier context. Only one step's logits are held at a time.
EvalReport evaluate(const ModelSource& source, std::span<const Token> tokens, const EvalOptions& options = {},
                    const EngineOptions& engine_options = {}, const Progress& progress = {});
EvalReport evaluate(const ModelSource& source, const EvalText& text, const EvalOptions& options = {},
                    const EngineOptions& engine_options = {}, const Progress& progress = {});

/// Scores windows of two tokens or more on an idle engine. A window may fill the whole context.
EvalReport evaluate(Engine& engine, std::span<const std::vector<Token>> windows, const Progress& progress = {});

/// How far a model's predictions are from its source's, as means over some tokens.
struct Divergence {
  std::int64_t tokens = 0;
  /// The Kullback-Leibler divergence KL(source || model) over the whole vocabulary, in nats.
  double kl = 0;
  /// The share of positions at which both find the same token likeliest.
  double top1_agreement = 0;
  double perplexity = 0;
  double source_perplexity = 0;
};

/// What a KL divergence means for a user, from the best to the worst. docs/checking.md gives the bounds.
enum class Verdict : std::uint8_t { kIntact, kClose, kDegraded, kHurt, kBadlyHurt };

Verdict verdict_of(double kl);

/// The fields of `EvalReport` describe the model, not its source.
struct Comparison : EvalReport {
  /// These three are means over all scored tokens, as in `Divergence`.
  double kl = 0;
  double top1_agreement = 0;
  double source_perplexity = 0;
  /// The figures for each `Passage::kind`.
  std::map<std::string, Divergence> kinds;
  /// The verdict on the kind of text with the highest KL.
  Verdict verdict = Verdict::kIntact;
  /// The size of each model's weights on the device, as packed.
  std::int64_t weight_bytes = 0;
  std::int64_t source_weight_bytes = 0;
};

struct CompareOptions {
  /// `window` and `max_windows` are as in `EvalOptions`.
  int window = 0;
  int max_windows = 0;
  /// The source's type. The source runs on the model's device with exact values, whatever the engine options say.
  DType source_dtype = DType::kAuto;
  /// Two models that do not fit the device together are loaded in turns, and the host holds the source's logits for a
  /// turn. A value other than 0 forces turns, and ends each with the window that brings the logits to this many bytes.
  std::int64_t turn_bytes = 0;
};

/// Scores the text with both models, which must have vocabularies of one size. They may be the same checkpoint, which
/// measures what the engine options cost.
Comparison compare(const ModelSource& model, const ModelSource& source, const EvalText& text,
                   const CompareOptions& options = {}, const EngineOptions& engine_options = {},
                   const Progress& progress = {});

}  // namespace halfweight
