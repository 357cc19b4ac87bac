// A back end whose model is a hash of the tokens that it finds in the paged cache, so that a wrong page, position or
// token changes the text. It checks every step against the contract of backend.h.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <set>

#include "backend/backend.h"
#include "base/portable.h"
#include "sampling/sampler.h"

namespace halfweight::test {

inline constexpr int kMockVocab = 24;
/// This token is never drawn. From it on, a text's logits are NaN. It also spoils the cache of its whole segment.
inline constexpr Token kPoison = kMockVocab - 1;

inline std::vector<float> mock_logits(std::span<const Token> tokens) {
  std::uint64_t state = 0;
  for (const Token token : tokens) state = sampling::split_mix(state, token);
  std::vector<float> logits(kMockVocab, NAN);
  if (std::ranges::count(tokens, kPoison) > 0) return logits;
  for (int i = 0; i < kMockVocab; ++i) logits[i] = static_cast<float>(sampling::split_mix(state, i) % 1000) / 300;
  return logits;
}

class MockBackend : public Backend {
 public:
  MockBackend(const BackendOptions& options, int depth)
      : options_(options), depth_(depth), sampler_(kMockVocab, kPoison, options.max_slots) {}

  [[nodiscard]] std::string device_name() const override { return "mock"; }
  [[nodiscard]] Footprint footprint() const override { return {}; }
  [[nodiscard]] std::int64_t free_bytes() const override { return 0; }
  void allocate_cache(int pages) override { cache_.resize(static_cast<std::size_t>(pages) * kPageTokens); }
  [[nodiscard]] int pipeline_depth() const override { return depth_; }

  void submit(const Step& step) override {
    check(step);
    std::vector<std::vector<float>> rows;
    for (const Segment& segment : step.segments) {
      std::vector<Token> seen;
      for (int position = 0; position < segment.position + segment.count; ++position) {
        Token& cell = cell_of(segment, position);
        const bool is_new = position >= segment.position;
        if (is_new) cell = step.tokens.at(rows.size());
        if (cell == kLastDrawn) cell = sampler_.last_drawn(segment.slot);
        if (drafts_overflow_ && step.verifies && position > segment.position) cell = kPoison;
        seen.push_back(cell);
        if (is_new) rows.push_back(mock_logits(seen));
      }
      for (int i = 0; i < segment.count && std::isnan(rows.back().front()); ++i) {
        cell_of(segment, segment.position + i) = kPoison;
      }
    }
    EXPECT_EQ(rows.size(), step.tokens.size());
    for (const History& history : step.histories) sampler_.set_history(history);
    std::vector<SampleResult>& answers = answers_.emplace_back();
    for (const SampleRequest& query : step.samples) {
      answers.push_back(sampler_.sample(rows.at(query.row).data(), 0, std::span(&query, 1), step.masks.data()).front());
    }
    steps_.push_back(step.tokens);
  }

  std::vector<SampleResult> collect() override {
    std::vector<SampleResult> answers = std::move(answers_.at(0));
    answers_.pop_front();
    return answers;
  }

  void make_drafts_overflow() { drafts_overflow_ = true; }

  /// The tokens of each step so far.
  [[nodiscard]] const std::vector<std::vector<Token>>& steps() const { return steps_; }

 private:
  Token& cell_of(const Segment& segment, int position) {
    return cache_.at((segment.pages[position / kPageTokens] * kPageTokens) + (position % kPageTokens));
  }

  void check(const Step& step) const {
    EXPECT_LT(std::ssize(answers_), depth_);
    EXPECT_FALSE(step.segments.empty());
    EXPECT_LE(std::ssize(step.tokens), options_.max_tokens);
    EXPECT_LE(std::ssize(step.samples), options_.max_samples);
    EXPECT_TRUE(std::ranges::is_partitioned(step.segments, [](const Segment& segment) { return segment.count == 1; }));
    EXPECT_EQ(std::ranges::adjacent_find(step.samples, std::greater_equal{}, &SampleRequest::row), step.samples.end());
    if (step.verifies) {
      EXPECT_LE(std::ssize(step.tokens), options_.max_verified_tokens);
      EXPECT_EQ(step.samples.size(), step.tokens.size());
    }
    std::set<int> slots;
    std::set<int> read;
    std::set<int> written;
    for (const Segment& segment : step.segments) {
      EXPECT_GT(segment.count, 0);
      EXPECT_LT(segment.position + segment.count, options_.max_positions);
      EXPECT_TRUE(segment.slot >= 0 && segment.slot < options_.max_slots && slots.insert(segment.slot).second);
      EXPECT_GE(std::ssize(segment.pages), ceil_div(segment.position + segment.count, kPageTokens));
      const int full = segment.position / kPageTokens;
      read.insert(segment.pages.begin(), segment.pages.begin() + full);
      for (const int page : segment.pages.subspan(full)) EXPECT_TRUE(written.insert(page).second);
    }
    for (const int page : written) EXPECT_FALSE(read.contains(page));
  }

  BackendOptions options_;
  int depth_;
  bool drafts_overflow_ = false;
  sampling::Sampler sampler_;
  std::vector<Token> cache_;
  std::deque<std::vector<SampleResult>> answers_;
  std::vector<std::vector<Token>> steps_;
};

}  // namespace halfweight::test
