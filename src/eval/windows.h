#pragma once

#include <optional>
#include <string>
#include <vector>

#include "halfweight/eval.h"
#include "model/model.h"

namespace halfweight::eval {

/// Tokens that are scored with no earlier context.
struct Window {
  std::vector<Token> tokens;
  /// The index of the first scored token. It is at least 1, and less than the length.
  int first_scored = 1;
  std::string kind;

  [[nodiscard]] int length() const { return static_cast<int>(tokens.size()); }
  [[nodiscard]] int scored() const { return length() - first_scored; }
};

/// The longest window that a model takes under these options. Refuses options that it cannot be loaded with.
int context_of(const Model& model, const EngineOptions& options);

/// Cuts a text into windows as it is read.
class Windows {
 public:
  /// Reads as far as the first window, so that a text that is too short is refused before a model is loaded.
  Windows(EvalText text, const EvalOptions& options, int context);

  /// An upper bound on the length of the windows.
  [[nodiscard]] int longest() const { return longest_; }
  /// The total for a progress report, or 0 if it is not known.
  [[nodiscard]] std::int64_t expected_tokens() const;
  [[nodiscard]] bool empty() const { return !ahead_.has_value(); }
  /// Returns nothing after the last window.
  std::optional<Window> take();
  /// Adds what the user should be told about the windows that were taken.
  void add_notices(EvalReport& report) const;

 private:
  std::optional<Window> read();
  Window cut_running_text(int length);

  EvalText text_;
  EvalOptions options_;
  int longest_;
  std::int64_t taken_ = 0;
  bool text_ended_ = false;
  /// Running text, of which the tokens from `start_` on are in no window yet.
  Passage running_;
  std::int64_t start_ = 0;
  bool filled_a_window_ = false;
  bool cut_a_passage_ = false;
  std::optional<Window> ahead_;
};

/// Adds a window that has been scored to a report's counts.
void count_window(const Window& window, EvalReport& report);

/// `expected` is 0 if the total is not known.
void report_scoring(const Progress& progress, std::int64_t done, std::int64_t expected);

}  // namespace halfweight::eval
