#include "engine/sequence.h"

#include <algorithm>
#include <utility>

#include "base/portable.h"
#include "sampling/rules.h"

namespace halfweight {

Sequence::Sequence(RequestId id, std::vector<Token> prompt, SamplingParams params, int max_model_len, bool shares_pages)
    : id_(id),
      params_(std::move(params)),
      tokens_(std::move(prompt)),
      prompt_length_(static_cast<int>(tokens_.size())),
      max_length_(prompt_length_ +
                  std::min(params_.max_tokens.value_or(max_model_len), max_model_len - prompt_length_)),
      rows_to_score_(params_.prompt_logprobs ? prompt_length_ - 1 : 0),
      shares_pages_(shares_pages) {
  std::ranges::sort(params_.stop_token_ids);
}

int Sequence::missing_pages() const {
  return std::max(0, ceil_div(position_ + backlog() + drafted(), kPageTokens) - static_cast<int>(pages_.size()));
}

bool Sequence::needs_next_page_of(const Sequence& other) const {
  const int page = other.known_pages_;
  const int end = (page + 1) * kPageTokens;
  return page < borrowable_pages() && other.shares_pages_ && end <= std::ssize(other.tokens_) &&
         std::equal(tokens_.begin(), tokens_.begin() + end, other.tokens_.begin());
}

void Sequence::borrow_pages(PageCache& pages) {
  for (; known_pages_ < borrowable_pages(); ++known_pages_) {
    const auto loan = pages.borrow(prefix_, page_tokens(known_pages_));
    if (!loan) break;
    pages_.push_back(loan->page);
    prefix_ = loan->prefix;
  }
  position_ = known_pages_ * kPageTokens;
}

void Sequence::start(Pool& slots) {
  slot_ = slots.take();
  slot_knows_history_ = false;
  has_borrowed_ = has_borrowed_ || position_ > 0;
  if (!cached_tokens_) cached_tokens_ = position_;
}

void Sequence::take_pages(PageCache& pages) {
  for (int missing = missing_pages(); missing > 0; --missing) pages_.push_back(pages.take());
}

void Sequence::publish(PageCache& pages) {
  if (!shares_pages_) return;
  const int full = std::min(position_, static_cast<int>(tokens_.size())) / kPageTokens;
  for (; known_pages_ < full; ++known_pages_) {
    prefix_ = pages.publish(pages_[known_pages_], prefix_, page_tokens(known_pages_));
  }
}

void Sequence::release(Pool& slots, PageCache& pages) {
  if (slot_ >= 0) slots.give_back(std::exchange(slot_, -1));
  for (; !pages_.empty(); pages_.pop_back()) pages.give_back(pages_.back());
  position_ = known_pages_ = 0;
  prefix_ = kEmptyPrefix;
  draft_.clear();
}

void Sequence::allow(std::vector<std::uint32_t> mask) {
  if (awaits_mask()) mask_ = std::move(mask);
}

int Sequence::chunk(int tokens, int queries) const {
  const int count = std::min(backlog(), tokens);
  // While the prompt is being scored, every row from `scores_asked_` on makes a query, the draw included.
  return scores_asked_ < rows_to_score_ ? std::min(count, scores_asked_ + queries - position_) : count;
}

int Sequence::queries_in(int count) const {
  const int scores = std::max(0, std::min(position_ + count, rows_to_score_) - scores_asked_);
  return scores + (position_ + count == length() ? 1 : 0);
}

void Sequence::advance(int count, Step& step) {
  const int end = position_ + count;
  const int row_of_position_zero = static_cast<int>(step.tokens.size()) - position_;
  if (!std::exchange(slot_knows_history_, true) && sampling::uses_history(draw_query(0))) {
    const auto output = tokens_.begin() + prompt_length_;
    step.histories.push_back({.slot = slot_,
                              .prompt = {tokens_.begin(), output},
                              .output = {output, tokens_.end()},
                              .logit_bias = params_.logit_bias});
  }
  step.segments.push_back({.slot = slot_, .position = position_, .count = count, .pages = pages_});
  if (awaits_draw()) {
    step.tokens.push_back(kLastDrawn);
  } else {
    step.tokens.insert(step.tokens.end(), tokens_.begin() + position_, tokens_.begin() + end - drafted());
  }
  if (drafted() > 0) return append_draft(step);
  for (; scores_asked_ < std::min(end, rows_to_score_); ++scores_asked_) {
    step.queries.push_back({.row = row_of_position_zero + scores_asked_,
                            .slot = slot_,
                            .target = tokens_[scores_asked_ + 1],
                            .top = *params_.prompt_logprobs});
  }
  position_ = end;
  if (end == length()) {
    step.queries.push_back(draw_query(row_of_position_zero + end - 1));
    if (params_.constrained) step.queries.back().mask = static_cast<int>(step.masks.size());
    step.masks.insert(step.masks.end(), mask_.begin(), mask_.end());
    ++draws_in_flight_;
  }
}

void Sequence::append_draft(Step& step) const {
  Query query = draw_query(static_cast<int>(step.tokens.size()) - 1);
  query.tentative = true;
  for (int i = 0; i <= drafted(); ++i, ++query.row, ++query.position) step.queries.push_back(query);
  step.tokens.insert(step.tokens.end(), draft_.begin(), draft_.end());
}

int Sequence::find_draft() {
  if (draft_overflowed_ || params_.constrained || sampling::has_penalties(draw_query(0))) return 0;
  return std::min(lookup_.search(tokens_), max_length_ - length() - 1);
}

void Sequence::draft(int count, PageCache& pages) {
  const int room = ((static_cast<int>(pages_.size()) + pages.available()) * kPageTokens) - length();
  // The guess for a draw in flight is skipped: the device knows better.
  for (int i = 0; i < std::min(count, room); ++i) draft_.push_back(lookup_.guess(tokens_, draws_in_flight_ + i));
  take_pages(pages);
}

int Sequence::settle(std::span<Answer> answers, std::span<const Token> eos_token_ids, Output& output) {
  int accepted = 0;
  // An overflow may come from a wrong guess and spread to the tokens before it. Plain steps tell whether it is real.
  draft_overflowed_ = !std::ranges::all_of(answers, &Answer::finite);
  for (; !draft_overflowed_; ++accepted) {
    ++position_;
    append_token(std::move(answers[accepted]), eos_token_ids, output);
    if (output.finish_reason != FinishReason::kNone || accepted == drafted() || tokens_.back() != draft_[accepted])
      break;
  }
  lookup_.learn(accepted);
  draft_.clear();
  return accepted;
}

void Sequence::accept(Answer answer, std::span<const Token> eos_token_ids, Output& output) {
  if (scores_received_ < rows_to_score_) {
    ++scores_received_;
    output.prompt_logprobs.push_back(std::move(answer.logprobs));
    return;
  }
  --draws_in_flight_;
  mask_.clear();
  append_token(std::move(answer), eos_token_ids, output);
}

void Sequence::append_token(Answer answer, std::span<const Token> eos_token_ids, Output& output) {
  const Token token = answer.logprobs.chosen.token;
  tokens_.push_back(token);
  output.tokens.push_back(token);
  if (params_.logprobs) output.logprobs.push_back(std::move(answer.logprobs));

  const bool is_eos = !params_.ignore_eos && std::ranges::count(eos_token_ids, token) > 0;
  if (is_eos || std::ranges::binary_search(params_.stop_token_ids, token)) {
    output.finish_reason = FinishReason::kStop;
  } else if (std::ssize(tokens_) == max_length_) {
    output.finish_reason = FinishReason::kLength;
  }
}

bool Sequence::recover(PageCache& pages) {
  for (const int page : pages_) pages.withdraw(page);
  if (!std::exchange(has_borrowed_, false)) return false;
  shares_pages_ = false;
  draws_in_flight_ = 0;
  scores_asked_ = scores_received_;
  ++attempt_;
  return true;
}

int Sequence::borrowable_pages() const {
  if (!shares_pages_) return 0;
  return (scores_asked_ < rows_to_score_ ? scores_asked_ : static_cast<int>(tokens_.size()) - 1) / kPageTokens;
}

PageTokens Sequence::page_tokens(int page) const {
  return std::span(tokens_).subspan(static_cast<std::size_t>(page) * kPageTokens).first<kPageTokens>();
}

Query Sequence::draw_query(int row) const {
  return {.row = row,
          .slot = slot_,
          .top = params_.logprobs.value_or(kNoLogprobs),
          .seed = *params_.seed,
          .position = length(),
          .temperature = params_.temperature,
          .top_k = params_.top_k,
          .top_p = params_.top_p,
          .min_p = params_.min_p,
          .presence_penalty = params_.presence_penalty,
          .frequency_penalty = params_.frequency_penalty,
          .repetition_penalty = params_.repetition_penalty,
          .biased = !params_.logit_bias.empty()};
}

}  // namespace halfweight
