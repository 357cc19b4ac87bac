#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "engine/pool.h"

namespace halfweight {

/// One request's tokens and how far the back end has been told to take them. With the host a step ahead, the last
/// tokens may be drawn on the device and not yet known here.
class Sequence {
 public:
  /// The request is valid, and has a seed. `max_model_len` bounds the prompt plus the output.
  Sequence(RequestId id, std::vector<Token> prompt, SamplingParams params, int max_model_len);

  [[nodiscard]] RequestId id() const { return id_; }
  /// Counts the tokens whose draw is in flight.
  [[nodiscard]] int length() const { return static_cast<int>(tokens_.size()) + draws_in_flight_; }
  [[nodiscard]] bool awaits_draw() const { return draws_in_flight_ > 0; }
  /// The tokens that have yet to pass through the model. The last token of all never does.
  [[nodiscard]] int backlog() const { return length() < max_length_ ? length() - position_ : 0; }
  /// The pages that the backlog needs beyond those held.
  [[nodiscard]] int missing_pages() const;

  /// Takes a slot, and tells it the history if penalties need that. No draw is in flight.
  void start(Pool& slots, Step& step);
  /// The missing pages are available.
  void take_pages(Pool& pages);
  /// Returns the slot and the pages, if it holds any. If it starts again, it computes its cache anew.
  void release(Pool& slots, Pool& pages);

  /// How much of the backlog fits in a step with room for this many tokens and queries, both positive.
  [[nodiscard]] int chunk(int tokens, int queries) const;
  /// How many queries a chunk makes.
  [[nodiscard]] int queries_in(int count) const;
  /// Appends a chunk to a step.
  void advance(int count, Step& step);

  /// Takes the finite answer to its oldest open query. `eos_token_ids` end it unless it ignores them.
  void accept(Answer answer, std::span<const Token> eos_token_ids, Output& output);

 private:
  [[nodiscard]] Query draw_query(int row) const;

  RequestId id_;
  SamplingParams params_;
  /// The prompt, then the output that is known.
  std::vector<Token> tokens_;
  int prompt_length_;
  int max_length_;
  int draws_in_flight_ = 0;

  /// The rows that score the prompt are those below `rows_to_score_`. Each is asked about once, even if it is computed
  /// again.
  int rows_to_score_;
  int scores_asked_ = 0;
  int scores_received_ = 0;

  /// Negative while it waits.
  int slot_ = -1;
  std::vector<int> pages_;
  /// The tokens below it have been submitted.
  int position_ = 0;
};

}  // namespace halfweight
