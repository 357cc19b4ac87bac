// Perplexity, from the log-probabilities that an engine reports for a prompt.
#include "halfweight/eval.h"

#include <algorithm>
#include <cmath>

#include "base/clock.h"
#include "engine/validation.h"
#include "eval/windows.h"

namespace halfweight {
namespace {

// Sums the log-probabilities of windows, one after the other, on an idle engine.
class Scorer {
 public:
  Scorer(Engine& engine, std::int64_t expected_tokens, const Progress& progress)
      : engine_(&engine),
        expected_tokens_(expected_tokens),
        progress_(&progress),
        report_{.device = engine.info().device, .notices = engine.info().notices} {}

  void score(const eval::Window& window) {
    check_tokens(window.tokens, "the text", engine_->info().vocab_size);
    std::vector<Token> prompt = window.tokens;
    SamplingParams params{.max_tokens = 1, .temperature = 0, .prompt_logprobs = 0};
    // A prompt must leave room for one output, so the context's last token is looked up among that output's
    // alternatives.
    if (window.length() == engine_->info().max_model_len) {
      prompt.pop_back();
      params.logprobs = kAllLogprobs;
    }

    position_ = 0;
    const RequestId request = engine_->add(std::move(prompt), params);
    try {
      while (engine_->busy()) {
        for (const Output& output : engine_->step()) receive(output, window);
      }
    } catch (...) {
      engine_->abort(request);
      throw;
    }
    eval::count_window(window, report_);
  }

  EvalReport finish() {
    report_.perplexity = std::exp(-sum_ / static_cast<double>(report_.tokens));
    report_.seconds = seconds_since(start_);
    return report_;
  }

 private:
  void receive(const Output& output, const eval::Window& window) {
    if (output.finish_reason == FinishReason::kError) throw Error(output.error);
    const auto add = [&](float logprob) {
      if (++position_ >= window.first_scored) sum_ += logprob;
    };
    for (const PositionLogprobs& position : output.prompt_logprobs) add(position.chosen.logprob);
    for (const PositionLogprobs& position : output.logprobs) {
      add(std::ranges::find(position.top, window.tokens.back(), &Logprob::token)->logprob);
    }
    eval::report_scoring(*progress_, report_.tokens + std::max(0, position_ + 1 - window.first_scored),
                         expected_tokens_);
  }

  Engine* engine_;
  std::int64_t expected_tokens_;
  const Progress* progress_;
  Clock::time_point start_ = Clock::now();
  EvalReport report_;
  double sum_ = 0;
  /// The position, in the current window, of the last token whose log-probability has arrived.
  int position_ = 0;
};

}  // namespace

EvalReport evaluate(Engine& engine, std::span<const std::vector<Token>> windows, const Progress& progress) {
  if (engine.busy()) throw InvalidArgument("evaluate needs an idle engine; finish or abort its requests");
  if (windows.empty()) throw InvalidArgument("there is no window to score; give at least one");
  const int context = engine.info().max_model_len;
  std::int64_t tokens = 0;
  for (const std::vector<Token>& window : windows) {
    require(window.size() >= 2 && std::ssize(window) <= context, "a window's length", window.size(),
            "from 2 to the context of ", context, " tokens");
    tokens += std::ssize(window) - 1;
  }
  Scorer scorer(engine, tokens, progress);
  for (const std::vector<Token>& window : windows) scorer.score({.tokens = window});
  return scorer.finish();
}

EvalReport evaluate(const ModelSource& source, const EvalText& text, const EvalOptions& options,
                    const EngineOptions& engine_options, const Progress& progress) {
  const int context = eval::context_of(open_model(source, engine_options.dtype), engine_options);
  eval::Windows windows(text, options, context);

  EngineOptions one_window = engine_options;
  one_window.max_model_len = std::min(windows.longest() + 1, context);
  one_window.max_num_seqs = 1;
  if (one_window.kv_cache_tokens > 0) {  // A cache of exactly one window is enough.
    one_window.max_model_len = static_cast<int>(
        std::clamp<std::int64_t>(one_window.kv_cache_tokens, windows.longest(), one_window.max_model_len));
  }
  Engine engine(source, one_window, 0, progress);
  Scorer scorer(engine, windows.expected_tokens(), progress);
  while (!windows.empty()) scorer.score(windows.take());
  EvalReport report = scorer.finish();
  windows.add_notices(report);
  return report;
}

EvalReport evaluate(const ModelSource& source, std::span<const Token> tokens, const EvalOptions& options,
                    const EngineOptions& engine_options, const Progress& progress) {
  const auto next = [rest = tokens]() mutable -> std::optional<Passage> {
    if (rest.empty()) return std::nullopt;
    const std::span<const Token> piece = rest.first(std::min<std::size_t>(rest.size(), kEvalWindow));
    rest = rest.subspan(piece.size());
    return Passage{.tokens = {piece.begin(), piece.end()}};
  };
  return evaluate(source, {.next = next, .expected_tokens = std::ssize(tokens)}, options, engine_options, progress);
}

}  // namespace halfweight
