#include "eval/windows.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "engine/sizing.h"
#include "engine/validation.h"

namespace halfweight {

EvalText text_of(std::vector<Passage> passages) {
  std::int64_t tokens = 0;
  for (const Passage& passage : passages) {
    tokens += std::max<std::int64_t>(0, std::ssize(passage.tokens) - passage.first_scored.value_or(0));
  }
  return {.next = [passages = std::move(passages), index = std::size_t{0}]() mutable -> std::optional<Passage> {
            if (index == passages.size()) return std::nullopt;
            return passages[index++];
          },
          .expected_tokens = tokens};
}

namespace eval {

int context_of(const Model& model, const EngineOptions& options) {
  check_options(options, 0);
  check_context(options, model.max_positions);
  return options.max_model_len > 0 ? options.max_model_len : model.max_positions;
}

Windows::Windows(EvalText text, const EvalOptions& options, int context)
    : text_(std::move(text)),
      options_(options),
      longest_(options.window != 0 ? options.window : std::min(kEvalWindow, context)) {
  require(options.window == 0 || (options.window >= 2 && options.window <= context), "window", options.window,
          "from 2 to the context of ", context, " tokens");
  require(options.max_windows >= 0, "max_windows", options.max_windows, "positive, or 0 for the whole text");
  ahead_ = read();
  if (ahead_) {
    if (text_ended_) longest_ = ahead_->length();
  } else if (running_.tokens.size() >= 2) {
    throw InvalidArgument(halfweight::text("the text is too short to score: it has ", running_.tokens.size(),
                                           " tokens and one window takes ", longest_,
                                           "; give more text, or lower --window"));
  } else if (cut_a_passage_) {
    throw InvalidArgument(halfweight::text("there is nothing to score: no reply starts within the window of ", longest_,
                                           " tokens; give shorter chats, or raise --window"));
  } else {
    throw InvalidArgument("the text is too short to score: it has under 2 tokens; give more text");
  }
}

std::int64_t Windows::expected_tokens() const {
  const std::int64_t limit = std::int64_t{options_.max_windows} * (longest_ - 1);
  if (limit == 0 || text_.expected_tokens == 0) return std::max(limit, text_.expected_tokens);
  return std::min(limit, text_.expected_tokens);
}

std::optional<Window> Windows::take() {
  const bool is_last = empty() || ++taken_ == options_.max_windows;
  return std::exchange(ahead_, is_last ? std::nullopt : read());
}

void Windows::add_notices(EvalReport& report) const {
  if (!cut_a_passage_) return;
  report.notices.push_back(
      text("some chats are longer than the window of ", longest_, " tokens, and were scored only that far"));
}

std::optional<Window> Windows::read() {
  while (!text_ended_) {
    if (std::ssize(running_.tokens) - start_ >= longest_) return cut_running_text(longest_);
    std::optional<Passage> passage = text_.next();
    if (!passage) break;
    std::vector<Token>& tokens = passage->tokens;
    if (passage->first_scored) {
      if (std::ssize(tokens) > longest_) {
        tokens.resize(longest_);
        cut_a_passage_ = true;
      }
      const int first = std::max(*passage->first_scored, 1);
      if (first < std::ssize(tokens)) return Window{std::move(tokens), first, std::move(passage->kind)};
    } else {
      running_.tokens.erase(running_.tokens.begin(), running_.tokens.begin() + std::exchange(start_, 0));
      running_.tokens.insert(running_.tokens.end(), tokens.begin(), tokens.end());
      running_.kind = std::move(passage->kind);
    }
  }
  text_ended_ = true;
  // Running text that fills no window is one shorter window, unless the caller chose the length.
  if (filled_a_window_ || options_.window != 0 || running_.tokens.size() < 2) return std::nullopt;
  return cut_running_text(static_cast<int>(running_.tokens.size()));
}

Window Windows::cut_running_text(int length) {
  const auto first = running_.tokens.begin() + start_;
  start_ += length;
  filled_a_window_ = true;
  return {.tokens = {first, first + length}, .kind = running_.kind};
}

void count_window(const Window& window, EvalReport& report) {
  ++report.windows;
  report.tokens += window.scored();
  report.window = std::max(report.window, window.length());
}

void report_scoring(const Progress& progress, std::int64_t done, std::int64_t expected) {
  if (progress) progress("Scoring text", done, expected == 0 ? 0 : std::max(done, expected));
}

}  // namespace eval
}  // namespace halfweight
