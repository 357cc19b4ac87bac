#include "halfweight/eval.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "base/clock.h"
#include "base/text.h"
#include "engine/sizing.h"
#include "engine/validation.h"
#include "model/model.h"

namespace halfweight {
namespace {

// The log-probability of all but the first token. `scored` is told how many each step adds, and may throw to cancel.
double score(Engine& engine, std::vector<Token> window, const std::function<void(std::int64_t)>& scored) {
  SamplingParams params{.max_tokens = 1, .temperature = 0, .prompt_logprobs = 0};
  // A prompt must leave room for one output, so the context's last token is looked up among that output's alternatives.
  const Token last = window.back();
  if (std::ssize(window) == engine.info().max_model_len) {
    window.pop_back();
    params.logprobs = kAllLogprobs;
  }

  double sum = 0;
  const RequestId request = engine.add(std::move(window), params);
  try {
    while (engine.busy()) {
      for (const Output& output : engine.step()) {
        if (output.finish_reason == FinishReason::kError) throw Error(output.error);
        for (const PositionLogprobs& position : output.prompt_logprobs) sum += position.chosen.logprob;
        for (const PositionLogprobs& position : output.logprobs) {
          sum += std::ranges::find(position.top, last, &Logprob::token)->logprob;
        }
        scored(std::ssize(output.prompt_logprobs) + std::ssize(output.logprobs));
      }
    }
  } catch (...) {
    engine.abort(request);
    throw;
  }
  return sum;
}

std::vector<std::vector<Token>> cut(std::span<const Token> tokens, const EvalOptions& options, int context) {
  require(options.window == 0 || (options.window >= 2 && options.window <= context), "window", options.window,
          "from 2 to the context of ", context, " tokens");
  require(options.max_windows >= 0, "max_windows", options.max_windows, "positive, or 0 for the whole text");
  const std::int64_t length = std::ssize(tokens);
  if (length < 2) throw InvalidArgument("the text is too short to score: it has under 2 tokens; give more text");
  if (length < options.window) {
    throw InvalidArgument(text("the text is too short to score: it has ", length, " tokens and one window takes ",
                               options.window, "; give more text, or lower --window"));
  }
  const std::int64_t window =
      options.window != 0 ? options.window : std::min<std::int64_t>({kEvalWindow, context, length});
  std::vector<std::vector<Token>> windows(
      std::min(length / window, options.max_windows != 0 ? options.max_windows : length));
  for (std::vector<Token>& each : windows) {
    each.assign(tokens.begin(), tokens.begin() + window);
    tokens = tokens.subspan(window);
  }
  return windows;
}

}  // namespace

EvalReport evaluate(Engine& engine, std::span<const std::vector<Token>> windows, const Progress& progress) {
  const auto start = Clock::now();
  if (engine.busy()) throw InvalidArgument("evaluate needs an idle engine; finish or abort its requests");
  if (windows.empty()) throw InvalidArgument("there is no window to score; give at least one");
  const EngineInfo& info = engine.info();
  EvalReport report{.device = info.device, .windows = static_cast<int>(windows.size()), .notices = info.notices};
  for (const std::vector<Token>& window : windows) {
    require(window.size() >= 2 && std::ssize(window) <= info.max_model_len, "a window's length", window.size(),
            "from 2 to the context of ", info.max_model_len, " tokens");
    check_tokens(window, "the text", info.vocab_size);
    report.tokens += std::ssize(window) - 1;
    report.window = std::max(report.window, static_cast<int>(window.size()));
  }

  double sum = 0;
  std::int64_t done = 0;
  for (const std::vector<Token>& window : windows) {
    sum += score(engine, window, [&](std::int64_t count) {
      done += count;
      if (progress) progress("Scoring text", done, report.tokens);
    });
  }
  report.perplexity = std::exp(-sum / static_cast<double>(report.tokens));
  report.seconds = seconds_since(start);
  return report;
}

EvalReport evaluate(const ModelSource& source, std::span<const Token> tokens, const EvalOptions& options,
                    const EngineOptions& engine_options, const Progress& progress) {
  check_options(engine_options, 0);
  const int positions = open_model(source, engine_options.dtype).max_positions;
  check_context(engine_options, positions);
  const int context = engine_options.max_model_len > 0 ? engine_options.max_model_len : positions;
  const std::vector<std::vector<Token>> windows = cut(tokens, options, context);

  EngineOptions one_window = engine_options;
  one_window.max_model_len = std::min(static_cast<int>(windows.front().size()) + 1, context);
  one_window.max_num_seqs = 1;
  if (one_window.kv_cache_tokens > 0) {  // A cache of exactly one window is enough.
    one_window.max_model_len = static_cast<int>(
        std::clamp<std::int64_t>(one_window.kv_cache_tokens, std::ssize(windows.front()), one_window.max_model_len));
  }
  Engine engine(source, one_window, 0, progress);
  return evaluate(engine, windows, progress);
}

}  // namespace halfweight
