// Perplexity, from the log-probabilities that an engine reports for a prompt.
#include "halfweight/eval.h"

#include <algorithm>
#include <cmath>

#include "base/clock.h"
#include "engine/validation.h"
#include "eval/scoring_model.h"
#include "eval/windows.h"

namespace halfweight {
namespace {

// Asks the engine for the log-probability of each of the window's tokens.
RequestId submit(Engine& engine, const eval::Window& window) {
  check_tokens(window.tokens, "the text", engine.info().vocab_size);
  std::vector<Token> prompt = window.tokens;
  SamplingParams params{.max_tokens = 1, .temperature = 0, .prompt_logprobs = 0};
  // A prompt must leave room for one output, so the context's last token is looked up among that output's alternatives.
  if (window.length() == engine.info().max_model_len) {
    prompt.pop_back();
    params.logprobs = kAllLogprobs;
  }
  return engine.add(std::move(prompt), params);
}

// Scores one window after the other on an idle engine, until `next` gives none.
EvalReport score(Engine& engine, const std::function<std::optional<eval::Window>()>& next, std::int64_t expected_tokens,
                 const Progress& progress) {
  const auto start = Clock::now();
  EvalReport report{.device = engine.info().device, .notices = engine.info().notices};
  double sum = 0;
  while (const std::optional<eval::Window> window = next()) {
    int position = 0;  // That of the last token whose log-probability has arrived.
    const auto add = [&](const Logprob& entry) { sum += ++position >= window->first_scored ? entry.logprob : 0; };
    const RequestId request = submit(engine, *window);
    try {
      while (engine.busy()) {
        for (const Output& output : engine.step()) {
          if (output.finish_reason == FinishReason::kError) throw Error(output.error);
          for (const PositionLogprobs& each : output.prompt_logprobs) add(each.chosen);
          for (const PositionLogprobs& each : output.logprobs) {
            add(*std::ranges::find(each.top, window->tokens.back(), &Logprob::token));
          }
          const int scored = std::max(0, position + 1 - window->first_scored);
          eval::report_scoring(progress, report.tokens + scored, expected_tokens);
        }
      }
    } catch (...) {
      engine.abort(request);
      throw;
    }
    eval::count_window(*window, report);
  }
  report.perplexity = std::exp(-sum / static_cast<double>(report.tokens));
  report.seconds = seconds_since(start);
  return report;
}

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
  auto window = windows.begin();
  const auto next = [&] { return window == windows.end() ? std::nullopt : std::optional(eval::Window{*window++}); };
  return score(engine, next, tokens, progress);
}

EvalReport evaluate(const ModelSource& source, const EvalText& text, const EvalOptions& options,
                    const EngineOptions& engine_options, const Progress& progress) {
  const Model model = open_model(source, engine_options);
  const int context = eval::context_of(model, engine_options);
  eval::Windows windows(text, options, context);

  int length = std::min(windows.longest() + 1, context);
  if (engine_options.kv_cache_tokens > 0) {  // A cache of exactly one window is enough.
    length = static_cast<int>(std::clamp<std::int64_t>(engine_options.kv_cache_tokens, windows.longest(), length));
  }
  Engine engine(eval::load_for_scoring(source, eval::one_window_options(model.plan, engine_options, length), progress));
  EvalReport report = score(engine, [&] { return windows.take(); }, windows.expected_tokens(), progress);
  windows.add_notices(report);
  return report;
}

EvalReport evaluate(const ModelSource& source, std::span<const Token> tokens, const EvalOptions& options,
                    const EngineOptions& engine_options, const Progress& progress) {
  // The tokens are copied a piece at a time, so that memory does not grow with the length of the text.
  const auto next = [rest = tokens]() mutable -> std::optional<Passage> {
    if (rest.empty()) return std::nullopt;
    const std::span<const Token> piece = rest.first(std::min<std::size_t>(rest.size(), kEvalWindow));
    rest = rest.subspan(piece.size());
    return Passage{.tokens = {piece.begin(), piece.end()}};
  };
  return evaluate(source, {.next = next, .expected_tokens = std::ssize(tokens)}, options, engine_options, progress);
}

}  // namespace halfweight
