// A back end whose model is a hash of the tokens that it finds in the paged cache, so that a wrong page, position or
// token changes the text. It checks every step against the contract of backend.h.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <set>

#include "backend/backend.h"
#include "backend/late_drawing.h"
#include "base/portable.h"
#include "engine/cache_policy.h"
#include "sampling/sampler.h"

namespace halfweight::test {

inline constexpr int kMockVocab = 24;
/// This token is never drawn. From it on, a text's logits are NaN. It also spoils the cache of its whole segment.
inline constexpr Token kPoison = kMockVocab - 1;

/// What the cache holds for a token. Like a real key, it depends on the whole text up to there.
struct MockCell {
  std::uint64_t state = 0;
  bool spoiled = false;
  /// The state of the text before the token.
  std::uint64_t before = 0;
  int group = -1;

  [[nodiscard]] MockCell then(Token token) const {
    return {.state = sampling::split_mix(state, token), .spoiled = spoiled || token == kPoison, .before = state};
  }

  [[nodiscard]] std::vector<float> logits() const {
    std::vector<float> logits(kMockVocab, NAN);
    for (int i = 0; i < kMockVocab && !spoiled; ++i)
      logits[i] = static_cast<float>(sampling::split_mix(state, i) % 1000) / 300;
    return logits;
  }
};

inline std::vector<float> mock_logits(std::span<const Token> tokens) {
  MockCell cell;
  for (const Token token : tokens) cell = cell.then(token);
  return cell.logits();
}

class MockBackend : public Backend, public LateDrawing {
 public:
  /// A window must be at least 2.
  MockBackend(const BackendOptions& options, int depth, const CachePolicy& policy = {})
      : options_(options), policy_(policy), depth_(depth), sampler_(kMockVocab, kPoison, options.max_slots) {}

  [[nodiscard]] std::string device_name() const override { return "mock"; }
  [[nodiscard]] Footprint footprint() const override { return {}; }
  [[nodiscard]] std::int64_t free_bytes() const override { return 0; }
  void allocate_cache(int pages) override { cache_.resize(static_cast<std::size_t>(pages) * kPageTokens); }
  [[nodiscard]] int pipeline_depth() const override { return depth_; }

  void submit(const Step& step) override {
    check(step);
    std::vector<std::vector<float>> rows;
    for (const Segment& segment : step.segments) {
      std::vector<MockCell> cells;
      MockCell last = read_context(segment);
      for (int i = 0; i < segment.count; ++i) {
        Token token = step.tokens.at(rows.size());
        if (token == kLastDrawn) token = sampler_.last_drawn(segment.slot);
        if (drafts_overflow_ && step.verifies && i > 0) token = kPoison;
        last = cells.emplace_back(last.then(token));
        rows.push_back(last.logits());
      }
      for (int position = segment.position; MockCell& cell : cells) {
        cell.spoiled = last.spoiled;
        for (cell.group = 0; cell.group < policy_.groups(); ++cell.group) cell_of(segment, cell.group, position) = cell;
        ++position;
      }
    }
    EXPECT_EQ(rows.size(), step.tokens.size());
    for (const History& history : step.histories) sampler_.set_history(history);
    std::vector<SampleResult>& answers = answers_.emplace_back();
    last_samples_.clear();
    for (const SampleRequest& query : step.samples) {
      const auto& [_, logits] = last_samples_.emplace_back(query, rows.at(query.row));
      answers.push_back(query.slot == kDrawnLate ? SampleResult{.finite = false} : answer(query, logits, step.masks));
    }
    steps_.push_back(step.tokens);
  }

  void draw_late(std::span<const SampleRequest> samples, std::span<const std::uint32_t> masks) override {
    ASSERT_EQ(samples.size(), last_samples_.size());
    for (std::size_t i = 0; i < samples.size(); ++i) {
      if (samples[i].slot < 0) continue;
      auto& [submitted, logits] = last_samples_[i];
      EXPECT_EQ(std::exchange(submitted.slot, samples[i].slot), kDrawnLate);
      EXPECT_EQ(submitted.position, samples[i].position);
      answers_.at(answers_.size() - 1).at(i) = answer(samples[i], logits, masks);
    }
  }

  [[nodiscard]] bool is_working() const override { return false; }

  std::vector<SampleResult> collect() override {
    std::vector<SampleResult> answers = std::move(answers_.at(0));
    answers_.pop_front();
    return answers;
  }

  void make_drafts_overflow() { drafts_overflow_ = true; }

  /// The tokens of each step so far.
  [[nodiscard]] const std::vector<std::vector<Token>>& steps() const { return steps_; }

 private:
  SampleResult answer(const SampleRequest& query, std::span<const float> logits, std::span<const std::uint32_t> masks) {
    return sampler_.sample(logits.data(), 0, std::span(&query, 1), masks.data()).front();
  }

  MockCell& cell_of(const Segment& segment, int group, int position) {
    return cache_.at((segment.table(group)[position / kPageTokens] * kPageTokens) + (position % kPageTokens));
  }

  [[nodiscard]] int first_page(const Segment& segment, int group) const {
    return group < policy_.full ? 0 : policy_.first_kept(segment.position);
  }

  /// Returns the cell before a segment, and checks that all that each group may read is of the same text.
  MockCell read_context(const Segment& segment) {
    MockCell last = segment.position == 0 ? MockCell{} : cell_of(segment, 0, segment.position - 1);
    for (int group = 0; group < policy_.groups(); ++group) {
      std::uint64_t state = last.state;
      bool is_intact = true;
      for (int position = segment.position - 1; position >= first_page(segment, group) * kPageTokens; --position) {
        const MockCell& cell = cell_of(segment, group, position);
        is_intact = is_intact && cell.group == group && cell.state == state;
        last.spoiled = last.spoiled || cell.spoiled;
        state = cell.before;
      }
      EXPECT_TRUE(is_intact) << "group " << group << " before position " << segment.position;
    }
    return last;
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
      ASSERT_EQ(std::ssize(segment.more_pages) + 1, policy_.groups());
      for (int group = 0; group < policy_.groups(); ++group) {
        const std::span<const int> table = segment.table(group);
        ASSERT_GE(std::ssize(table), ceil_div(segment.position + segment.count, kPageTokens));
        const int full = segment.position / kPageTokens;
        read.insert(table.begin() + first_page(segment, group), table.begin() + full);
        for (const int page : table.subspan(full)) EXPECT_TRUE(written.insert(page).second);
      }
    }
    for (const int page : written) EXPECT_FALSE(read.contains(page));
  }

  BackendOptions options_;
  CachePolicy policy_;
  int depth_;
  bool drafts_overflow_ = false;
  sampling::Sampler sampler_;
  std::vector<MockCell> cache_;
  std::deque<std::vector<SampleResult>> answers_;
  /// The samples of the newest step, with their logits.
  std::vector<std::pair<SampleRequest, std::vector<float>>> last_samples_;
  std::vector<std::vector<Token>> steps_;
};

}  // namespace halfweight::test
