#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "engine/cache_forecast.h"
#include "engine/checked_request.h"
#include "engine/free_list.h"
#include "engine/page_tables.h"
#include "engine/prompt_lookup.h"

namespace halfweight {

/// One completion: its tokens, its pages of the KV cache, and how far the submitted steps take it. The host runs a step
/// ahead of the device, so the last token may have been drawn there and not yet be known here.
class Sequence {
 public:
  /// `completion` counts the request's completions from 0. `max_model_len` bounds the prompt plus the output. With
  /// `shares_pages`, the sequence borrows pages from the prefix cache and publishes its own there. The
  /// cache must outlive it.
  Sequence(RequestId id, std::shared_ptr<const CheckedRequest> request, int completion, int max_model_len,
           PageCache& pages, bool shares_pages);

  [[nodiscard]] RequestId id() const { return id_; }
  /// The number of tokens in the prompt and the output, including those whose draw is in flight.
  [[nodiscard]] int length() const { return static_cast<int>(tokens().size()) + draws_in_flight_; }
  [[nodiscard]] bool awaits_draw() const { return draws_in_flight_ > 0; }
  [[nodiscard]] bool has_drawn() const { return length() > prompt_length_; }
  [[nodiscard]] bool has_started() const { return cached_tokens_.has_value(); }
  /// The number of tokens that it found in the prefix cache when it first started.
  [[nodiscard]] int cached_tokens() const { return cached_tokens_.value_or(0); }
  /// Counts the restarts by `recover`. Results that belong to an earlier attempt are discarded.
  [[nodiscard]] int attempt() const { return attempt_; }
  /// The first position that has been neither submitted nor found in the prefix cache.
  [[nodiscard]] int position() const { return position_; }
  /// The number of tokens that have yet to pass through the model. The completion's final token never does.
  [[nodiscard]] int backlog() const { return length() < max_length_ ? length() - position_ : 0; }
  [[nodiscard]] int held_pages() const { return pages_.held(); }
  /// The pages that the backlog and the draft need beyond those held.
  [[nodiscard]] int missing_pages() const { return pages_.missing(planned_length()); }

  /// The number of output tokens, including those whose draw is in flight, and how many more it may get.
  [[nodiscard]] int output_length() const { return length() - prompt_length_; }
  [[nodiscard]] int most_to_come() const { return max_length_ - length(); }
  /// What it needs beyond its backlog's pages, if it gets this many more tokens.
  [[nodiscard]] int growth(int tokens) const { return pages_.growth(length(), length() + tokens - 1); }
  [[nodiscard]] PageDemand demand(int tokens) const;

  /// The `page_hashes` of the prompt's pages that it could borrow.
  [[nodiscard]] std::span<const std::uint64_t> borrowable_hashes() const;
  /// The hash of the page that it will publish next, if that page is part of the prompt.
  [[nodiscard]] std::optional<std::uint64_t> next_page_hash() const;
  /// Takes the pages that the prefix cache has of its text. Call it with no pages held and no draw in flight.
  void borrow_pages();
  void start(FreeList& slots);
  /// Takes `missing_pages` pages, which must be available.
  void take_pages() { pages_.grow(planned_length()); }
  /// Offers the pages that are full, and whose tokens are known, to the prefix cache. Then frees those that have left
  /// the sliding window.
  void settle_pages();
  /// Frees its slot and its pages, if it holds any.
  void release(FreeList& slots);

  /// Gives a constrained request the mask for its next draw. A second mask is ignored.
  void allow(std::vector<std::uint32_t> mask);
  [[nodiscard]] bool awaits_mask() const { return params().constrained && mask_.empty(); }
  /// A constrained request advances when it has its mask. If it may, it also advances while its last draw is in flight,
  /// when the mask cannot be known yet. It then `draws_late`, until `draw_late` or `take_back` is called.
  [[nodiscard]] bool ready(bool may_draw_late = false) const {
    return !params().constrained || (awaits_draw() ? may_draw_late : !mask_.empty());
  }
  [[nodiscard]] bool draws_late() const { return draws_late_; }
  /// Returns the request for the late draw, and appends its mask, which must have come.
  SampleRequest draw_late(int row, std::vector<std::uint32_t>& masks);
  /// Gives up the late draw. Its row is computed again once the mask has come.
  void take_back();

  /// How many tokens of the backlog fit in a step with room for this many tokens and samples, both positive.
  [[nodiscard]] int chunk(int tokens, int samples) const;
  /// How many samples the next `count` tokens ask for.
  [[nodiscard]] int samples_in(int count) const;
  /// Appends the next `count` tokens to a step. With a draft, they are the backlog's one token and the draft, and the
  /// position does not move until `verify_draft`.
  void advance(int count, Step& step);

  /// Looks for a draft, and returns its length. There is none under penalties or a mask, since a draw then depends on
  /// the draws before it, and not just on the logits.
  int find_draft();
  /// Takes up to `count` tokens of the draft that was found, as far as its own pages and the available ones hold them.
  void draft(int count);
  [[nodiscard]] int drafted() const { return static_cast<int>(draft_.size()); }
  /// Appends the drawn tokens up to the first that differs from the draft. Returns the number of accepted draft tokens.
  int verify_draft(std::span<SampleResult> results, Output& output);

  /// Takes the result of its oldest sample in flight, which must be finite.
  void accept(SampleResult result, Output& output);
  /// Handles logits that are not finite, by withdrawing its pages from the prefix cache. An overflow can spread to the
  /// earlier tokens of its chunk, so a borrowed page may be the cause. If it has borrowed any, it returns true, and is
  /// ready to restart without the prefix cache once it is released.
  bool recover();

 private:
  [[nodiscard]] const SamplingParams& params() const { return request_->params; }
  /// The prompt, then the output that is known.
  [[nodiscard]] std::span<const Token> tokens() const { return tokens_.empty() ? request_->prompt : tokens_; }
  /// Leaves out the pages of its last token and of the tokens that it has yet to score, since it needs their logits.
  [[nodiscard]] int borrowable_pages() const;
  /// The length of its text in the cache, once the backlog and the draft have run.
  [[nodiscard]] int planned_length() const { return position_ + backlog() + drafted(); }
  /// Whether `min_tokens` forbids the token at this position to end the output.
  [[nodiscard]] bool is_early(int position) const { return position - prompt_length_ < params().min_tokens; }
  [[nodiscard]] bool mask_allows_only_endings() const;
  /// The request to sample the token at `position`, without its mask.
  [[nodiscard]] SampleRequest draw_request(int row, int position) const;
  void apply_mask(SampleRequest& sample, std::vector<std::uint32_t>& masks) const;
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

  /// The positions below `rows_to_score_` give the prompt's log-probabilities. Each is asked for once, even if it is
  /// computed again after a preemption.
  int rows_to_score_;
  int scores_asked_ = 0;
  int scores_received_ = 0;

  /// The slot is negative while the sequence waits.
  int slot_ = -1;
  bool slot_knows_history_ = false;
  PageTables pages_;
  int position_ = 0;

  bool shares_pages_;
  bool has_borrowed_ = false;
  std::optional<int> cached_tokens_;
  int attempt_ = 0;

  /// The mask for the next draw, which is kept until that draw's result has come.
  std::vector<std::uint32_t> mask_;
  bool draws_late_ = false;

  bool draft_overflowed_ = false;
  PromptLookup lookup_;
  /// The draft in flight, which is kept until it has been verified.
  std::vector<Token> draft_;
};

}  // namespace halfweight
