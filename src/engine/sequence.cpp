#include "engine/sequence.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "backend/late_drawing.h"
#include "sampling/rules.h"

namespace halfweight {

Sequence::Sequence(RequestId id, std::shared_ptr<const CheckedRequest> request, int completion, int max_model_len,
                   PageCache& pages, bool shares_pages)
    : id_(id),
      request_(std::move(request)),
      seed_(*params().seed + completion),
      prompt_length_(static_cast<int>(request_->prompt.size())),
      max_length_(prompt_length_ +
                  std::min(params().max_tokens.value_or(max_model_len), max_model_len - prompt_length_)),
      rows_to_score_(params().prompt_logprobs && completion == 0 ? prompt_length_ - 1 : 0),
      pages_(pages, request_->empty_prefix),
      shares_pages_(shares_pages) {}

PageDemand Sequence::demand(int tokens) const {
  return {.steps = std::max(1, tokens), .growth = growth(tokens), .freed = pages_.held_alone() + missing_pages()};
}

std::span<const std::uint64_t> Sequence::borrowable_hashes() const {
  return std::span(request_->page_hashes)
      .first(std::min<std::size_t>(borrowable_pages(), request_->page_hashes.size()));
}

std::optional<std::uint64_t> Sequence::next_page_hash() const {
  if (!shares_pages_ || pages_.known() >= std::ssize(request_->page_hashes)) return std::nullopt;
  return request_->page_hashes[pages_.known()];
}

void Sequence::borrow_pages() {
  pages_.borrow(tokens().first(static_cast<std::size_t>(borrowable_pages()) * kPageTokens));
  position_ = pages_.known() * kPageTokens;
}

void Sequence::start(FreeList& slots) {
  if (tokens_.empty()) tokens_ = request_->prompt;
  slot_ = slots.take();
  slot_knows_history_ = false;
  has_borrowed_ = has_borrowed_ || position_ > 0;
  if (!cached_tokens_) cached_tokens_ = position_;
}

void Sequence::settle_pages() {
  const int settled = draws_late_ ? position_ - 1 : position_;  // That row may yet be taken back.
  if (shares_pages_) pages_.publish(std::span(tokens_).first(std::min<std::size_t>(settled, tokens_.size())));
  pages_.slide(settled);
}

void Sequence::release(FreeList& slots) {
  if (slot_ >= 0) slots.give_back(std::exchange(slot_, -1));
  pages_.release(request_->empty_prefix);
  position_ = 0;
  draft_.clear();
}

void Sequence::allow(std::vector<std::uint32_t> mask) {
  if (awaits_mask()) mask_ = std::move(mask);
}

int Sequence::chunk(int tokens, int samples) const {
  const int count = std::min(backlog(), tokens);
  // While the prompt is being scored, every row from `scores_asked_` on makes a sample, the draw included.
  return scores_asked_ < rows_to_score_ ? std::min(count, scores_asked_ + samples - position_) : count;
}

int Sequence::samples_in(int count) const {
  const int scores = std::max(0, std::min(position_ + count, rows_to_score_) - scores_asked_);
  return scores + (position_ + count == length() ? 1 : 0);
}

void Sequence::advance(int count, Step& step) {
  const int end = position_ + count;
  const int row_of_position_zero = static_cast<int>(step.tokens.size()) - position_;
  if (!std::exchange(slot_knows_history_, true)) append_history(step);
  pages_.describe(step.segments.emplace_back(Segment{.slot = slot_, .position = position_, .count = count}));
  if (awaits_draw()) {
    step.tokens.push_back(kLastDrawn);
  } else {
    step.tokens.insert(step.tokens.end(), tokens_.begin() + position_, tokens_.begin() + end - drafted());
  }
  if (drafted() > 0) return append_draft(step);
  for (; scores_asked_ < std::min(end, rows_to_score_); ++scores_asked_) {
    step.samples.push_back({.row = row_of_position_zero + scores_asked_,
                            .slot = slot_,
                            .target = tokens_[scores_asked_ + 1],
                            .top = *params().prompt_logprobs});
  }
  position_ = end;
  if (end == length()) {
    SampleRequest& sample = step.samples.emplace_back(draw_request(row_of_position_zero + end - 1, end));
    draws_late_ = params().constrained && awaits_draw();
    if (draws_late_) {
      sample.slot = LateDrawing::kDrawnLate;
    } else if (params().constrained) {
      apply_mask(sample, step.masks);
    }
    ++draws_in_flight_;
  }
}

SampleRequest Sequence::draw_late(int row, std::vector<std::uint32_t>& masks) {
  draws_late_ = false;
  SampleRequest sample = draw_request(row, position_);
  apply_mask(sample, masks);
  settle_pages();
  return sample;
}

void Sequence::take_back() {
  draws_late_ = false;
  --draws_in_flight_;
  --position_;
}

void Sequence::apply_mask(SampleRequest& sample, std::vector<std::uint32_t>& masks) const {
  sample.mask = static_cast<int>(masks.size());
  sample.bars_endings = sample.bars_endings && !mask_allows_only_endings();
  masks.insert(masks.end(), mask_.begin(), mask_.end());
}

void Sequence::append_history(Step& step) const {
  if (!sampling::uses_history(draw_request(0, length()))) return;
  const auto output = tokens_.begin() + prompt_length_;
  step.histories.push_back({.slot = slot_,
                            .prompt = {tokens_.begin(), output},
                            .output = {output, tokens_.end()},
                            .logit_bias = params().logit_bias,
                            .endings = request_->endings});
}

void Sequence::append_draft(Step& step) const {
  const int first_row = static_cast<int>(step.tokens.size()) - 1;
  for (int i = 0; i <= drafted(); ++i)
    step.samples.emplace_back(draw_request(first_row + i, length() + i)).tentative = true;
  step.tokens.insert(step.tokens.end(), draft_.begin(), draft_.end());
}

int Sequence::find_draft() {
  if (draft_overflowed_ || params().constrained || sampling::has_penalties(draw_request(0, 0))) return 0;
  return std::min(lookup_.search(tokens_), max_length_ - length() - 1);
}

void Sequence::draft(int count) {
  const int room = pages_.room() - length();
  // A token whose draw is in flight needs no guess, since the device has the real one.
  for (int i = 0; i < std::min(count, room); ++i) draft_.push_back(lookup_.guess(tokens_, draws_in_flight_ + i));
  take_pages();
}

int Sequence::verify_draft(std::span<SampleResult> results, Output& output) {
  int accepted = 0;
  // An overflow may come from a wrong guess and spread to the tokens before it, so go on without drafts to find out.
  draft_overflowed_ = !std::ranges::all_of(results, &SampleResult::finite);
  for (; !draft_overflowed_; ++accepted) {
    ++position_;
    append_token(std::move(results[accepted]), output);
    if (output.finish_reason != FinishReason::kNone || accepted == drafted() || tokens_.back() != draft_[accepted])
      break;
  }
  lookup_.learn(accepted);
  draft_.clear();
  return accepted;
}

void Sequence::accept(SampleResult result, Output& output) {
  if (scores_received_ < rows_to_score_) {
    ++scores_received_;
    output.prompt_logprobs.push_back(std::move(result.logprobs));
    return;
  }
  --draws_in_flight_;
  mask_.clear();
  append_token(std::move(result), output);
}

void Sequence::append_token(SampleResult result, Output& output) {
  const Token token = result.logprobs.chosen.token;
  tokens_.push_back(token);
  output.tokens.push_back(token);
  if (params().logprobs) output.logprobs.push_back(std::move(result.logprobs));

  if (std::ranges::binary_search(params().ignore_eos ? params().stop_token_ids : request_->endings, token)) {
    output.finish_reason = FinishReason::kStop;
  } else if (std::ssize(tokens_) == max_length_) {
    output.finish_reason = FinishReason::kLength;
  }
}

bool Sequence::recover() {
  pages_.withdraw();
  if (!std::exchange(has_borrowed_, false)) return false;
  shares_pages_ = false;
  draws_in_flight_ = 0;
  draws_late_ = false;
  scores_asked_ = scores_received_;
  ++attempt_;
  return true;
}

int Sequence::borrowable_pages() const {
  if (!shares_pages_) return 0;
  return (scores_asked_ < rows_to_score_ ? scores_asked_ : static_cast<int>(tokens().size()) - 1) / kPageTokens;
}

bool Sequence::mask_allows_only_endings() const {
  const auto is_allowed = [&](Token token) {
    return token / kMaskWordBits < std::ssize(mask_) && sampling::allows(mask_.data(), token);
  };
  std::int64_t allowed = 0;
  for (const std::uint32_t word : mask_) allowed += std::popcount(word);
  return std::ranges::count_if(request_->endings, is_allowed) == allowed;
}

SampleRequest Sequence::draw_request(int row, int position) const {
  return {.row = row,
          .slot = slot_,
          .top = params().logprobs.value_or(kNoLogprobs),
          .seed = seed_,
          .position = position,
          .temperature = params().temperature,
          .top_k = params().top_k,
          .top_p = params().top_p,
          .min_p = params().min_p,
          .presence_penalty = params().presence_penalty,
          .frequency_penalty = params().frequency_penalty,
          .repetition_penalty = params().repetition_penalty,
          .biased = !params().logit_bias.empty(),
          .bars_endings = is_early(position)};
}

}  // namespace halfweight
