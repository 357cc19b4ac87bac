#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "engine/checked_request.h"
#include "engine/page_cache.h"
#include "engine/pool.h"
#include "engine/prompt_lookup.h"

namespace halfweight {

/// One request's tokens and how far the back end has been told to take them. With the host a step ahead, the last
/// tokens may be drawn on the device and not yet known here.
class Sequence {
 public:
  /// One of the request's completions, which count from 0. `max_model_len` bounds the prompt plus the output. With
  /// `shares_pages` it borrows from the prefix cache and publishes to it.
  Sequence(RequestId id, std::shared_ptr<const CheckedRequest> request, int completion, int max_model_len,
           bool shares_pages);

  [[nodiscard]] RequestId id() const { return id_; }
  /// Counts the tokens whose draw is in flight.
  [[nodiscard]] int length() const { return static_cast<int>(tokens().size()) + draws_in_flight_; }
  [[nodiscard]] bool awaits_draw() const { return draws_in_flight_ > 0; }
  [[nodiscard]] bool has_drawn() const { return length() > prompt_length_; }
  [[nodiscard]] bool has_started() const { return cached_tokens_.has_value(); }
  /// What it borrowed when it first started.
  [[nodiscard]] int cached_tokens() const { return cached_tokens_.value_or(0); }
  /// The results of the samples of an earlier attempt are void.
  [[nodiscard]] int attempt() const { return attempt_; }
  /// The tokens below it have been submitted or borrowed.
  [[nodiscard]] int position() const { return position_; }
  /// The tokens that have yet to pass through the model. The last token of all never does.
  [[nodiscard]] int backlog() const { return length() < max_length_ ? length() - position_ : 0; }
  [[nodiscard]] int held_pages() const { return static_cast<int>(pages_.size()); }
  /// The pages that the backlog and the draft need beyond those held.
  [[nodiscard]] int missing_pages() const;

  /// The `page_hashes` of the prompt's pages that it could borrow.
  [[nodiscard]] std::span<const std::uint64_t> borrowable_hashes() const;
  /// The hash of the page that it will publish next, if that is part of the prompt.
  [[nodiscard]] std::optional<std::uint64_t> next_page_hash() const;
  /// Skips what the prefix cache has. It holds no pages, and no draw is in flight.
  void borrow_pages(PageCache& pages);
  void start(Pool& slots);
  /// The missing pages are available.
  void take_pages(PageCache& pages);
  /// Offers the pages that are full, and whose tokens are known, to the prefix cache.
  void publish(PageCache& pages);
  /// Returns the slot and the pages, if it holds any.
  void release(Pool& slots, PageCache& pages);

  /// A constrained request advances only when it has the mask for its next draw. A second mask is ignored.
  void allow(std::vector<std::uint32_t> mask);
  [[nodiscard]] bool awaits_mask() const { return params().constrained && mask_.empty(); }
  [[nodiscard]] bool ready() const { return !params().constrained || (!mask_.empty() && !awaits_draw()); }

  /// How much of the backlog fits in a step with room for this many tokens and samples, both positive.
  [[nodiscard]] int chunk(int tokens, int samples) const;
  /// How many samples a chunk makes.
  [[nodiscard]] int samples_in(int count) const;
  /// Appends a chunk to a step. With a draft, the chunk is the backlog's one token and the draft, and the sequence
  /// stands still until `settle`.
  void advance(int count, Step& step);

  /// How many tokens it would guess after its backlog of one. None if a draw depends on those before it in any way but
  /// through the logits.
  int find_draft();
  /// Guesses up to `count` of those, as far as its pages and the available ones hold them.
  void draft(int count, PageCache& pages);
  [[nodiscard]] int drafted() const { return static_cast<int>(draft_.size()); }
  /// Takes the draws before and after each token of the draft, for as long as they agree with it. Returns how many did.
  int settle(std::span<SampleResult> results, Output& output);

  /// Takes the finite result of its oldest open sample.
  void accept(SampleResult result, Output& output);
  /// Takes a result that is not finite, and withdraws its pages from the prefix cache. True if the cause may be a page
  /// that it borrowed, since an overflow can spread to the earlier tokens of its chunk: it is then set to make a new
  /// attempt without borrowing, once released.
  bool recover(PageCache& pages);

 private:
  [[nodiscard]] const SamplingParams& params() const { return request_->params; }
  /// The prompt, then the output that is known.
  [[nodiscard]] std::span<const Token> tokens() const { return tokens_.empty() ? request_->prompt : tokens_; }
  /// It needs the logits of its last token, and of those that it has yet to score.
  [[nodiscard]] int borrowable_pages() const;
  [[nodiscard]] PageTokens page_tokens(int page) const;
  /// Whether the token at this position may not end the output.
  [[nodiscard]] bool is_early(int position) const { return position - prompt_length_ < params().min_tokens; }
  [[nodiscard]] bool mask_allows_only_endings() const;
  /// The request to sample the token at `position`, without its mask.
  [[nodiscard]] SampleRequest draw_request(int row, int position) const;
  void append_history(Step& step) const;
  void append_draft(Step& step) const;
  void append_token(SampleResult result, Output& output);

  RequestId id_;
  std::shared_ptr<const CheckedRequest> request_;
  std::uint64_t seed_;
  /// Empty until it first starts, so that the completions in the queue share one copy of their prompt.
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
  bool slot_knows_history_ = false;
  std::vector<int> pages_;
  int position_ = 0;

  bool shares_pages_;
  bool has_borrowed_ = false;
  std::optional<int> cached_tokens_;
  /// The first pages, which were borrowed or have been offered, and the name of their text.
  int known_pages_ = 0;
  Prefix prefix_;
  int attempt_ = 0;

  /// Kept until the draw's result has come.
  std::vector<std::uint32_t> mask_;

  bool draft_overflowed_ = false;
  PromptLookup lookup_;
  /// Kept until its results have come.
  std::vector<Token> draft_;
};

}  // namespace halfweight
