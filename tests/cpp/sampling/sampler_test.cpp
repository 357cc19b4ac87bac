#include "sampling/sampler.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "sampling/random_samples.h"

namespace halfweight::sampling {
namespace {

using testing::ElementsAre;

SampleResult ask(Sampler& sampler, const std::vector<float>& logits, const SampleRequest& query) {
  return sampler.sample(logits.data(), logits.size(), std::span(&query, 1)).front();
}

SampleResult ask(const std::vector<float>& logits, const SampleRequest& query) {
  Sampler sampler(std::ssize(logits), std::ssize(logits), 1);
  return ask(sampler, logits, query);
}

Token token_in(const SampleResult& answer) { return answer.logprobs.chosen.token; }

std::set<Token> drawable(const std::vector<float>& logits, SampleRequest query) {
  std::set<Token> tokens;
  for (query.position = 0; query.position < 400; ++query.position) tokens.insert(token_in(ask(logits, query)));
  return tokens;
}

std::vector<float> logits_for(std::vector<float> probabilities) {
  for (float& value : probabilities) value = std::log(value);
  return probabilities;
}

/// The filters by a full sort in float64, then the race with no short cuts.
Token reference_draw(const std::vector<float>& logits, const SampleRequest& query) {
  std::vector<Token> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](Token token) { return logits[token]; });
  if (query.temperature == 0 || query.top_k == 1) return order.front();
  const auto log_weight = [&, peak = double{logits[order.front()]}](Token token) {
    return (logits[token] - peak) / query.temperature;
  };
  const auto cut_below = [&](Token last) { std::erase_if(order, [&](Token t) { return logits[t] < logits[last]; }); };

  std::erase_if(order, [&](Token token) { return std::exp(log_weight(token)) < query.min_p; });
  if (query.top_k > 0 && query.top_k < std::ssize(order)) cut_below(order[query.top_k - 1]);
  if (query.top_p < 1) {
    std::vector<double> sums(order.size());
    std::transform_inclusive_scan(order.begin(), order.end(), sums.begin(), std::plus{},
                                  [&](Token token) { return std::exp(log_weight(token)); });
    cut_below(order[std::ranges::lower_bound(sums, query.top_p * sums.back()) - sums.begin()]);
  }
  const std::uint64_t stream = split_mix(split_mix(query.seed, 0), query.position);
  return std::ranges::max(order, {}, [&](Token token) {
    const double uniform = (static_cast<double>(split_mix(stream, token) >> 32U) + 0.5) * 0x1p-32;
    return log_weight(token) - std::log(-std::log1p(-uniform));
  });
}

TEST(Sampler, DrawsWhatASortingReferenceDraws) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 1500; ++trial) {
    const int size = trial < 10 ? 151'936 : test::one_of(random, {1, 7, 200, 5000});
    const std::vector<float> logits = test::random_logits(random, size);
    const SampleRequest query = test::random_draw(random);
    ASSERT_EQ(token_in(ask(logits, query)), reference_draw(logits, query)) << "trial " << trial;
  }
}

TEST(Sampler, DrawsFromTheSoftmaxAcrossSeedsAndAcrossPositions) {
  constexpr int kDraws = 20'000;
  const std::vector<float> probabilities = {0.02F, 0.4F, 0.08F, 0.3F, 0.15F, 0.05F};
  std::vector<float> logits = logits_for(probabilities);
  for (float& logit : logits) logit *= 2;
  for (const bool by_seed : {true, false}) {
    std::vector<int> counts(logits.size());
    for (int i = 0; i < kDraws; ++i) {
      ++counts[token_in(ask(logits, {.seed = by_seed ? i : 0U, .position = by_seed ? 0 : i, .temperature = 2}))];
    }
    double chi_squared = 0;
    for (std::size_t i = 0; i < counts.size(); ++i) {
      const double expected = probabilities[i] * kDraws;
      chi_squared += std::pow(counts[i] - expected, 2) / expected;
    }
    EXPECT_LT(chi_squared, 20.5);  // The 99.9th percentile for five degrees of freedom.
  }
}

TEST(Sampler, EachFilterSeesWhatTheOnesBeforeItKept) {
  const std::vector<float> logits = logits_for({0.1F, 0.4F, 0.2F, 0.3F});
  EXPECT_THAT(drawable(logits, {.temperature = 1}), ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(drawable(logits, {.temperature = 1, .top_k = 2}), ElementsAre(1, 3));
  EXPECT_THAT(drawable(logits, {.temperature = 1, .top_p = 0.75F}), ElementsAre(1, 2, 3));
  EXPECT_THAT(drawable(logits, {.temperature = 1, .min_p = 0.4F}), ElementsAre(1, 2, 3));
  EXPECT_THAT(drawable(logits, {.temperature = 0.5F, .min_p = 0.4F}), ElementsAre(1, 3));
  EXPECT_THAT(drawable(logits, {.temperature = 1, .top_k = 3, .top_p = 0.75F}), ElementsAre(1, 3));
  EXPECT_THAT(drawable(logits, {.temperature = 1, .top_p = 0.75F, .min_p = 0.4F}), ElementsAre(1, 3));
}

TEST(Sampler, SurvivesExtremeLogitsAndSettings) {
  const std::vector<float> logits = {-3e38F, 3e38F, 0, -0.0F};
  EXPECT_THAT(drawable(logits, {.temperature = 1e-5F, .top_k = 4, .top_p = 1e-45F}), ElementsAre(1));
  EXPECT_THAT(drawable(logits, {.temperature = 1e-45F}), ElementsAre(1));
  EXPECT_THAT(drawable(logits, {.temperature = 3e38F, .top_k = 3, .min_p = 1e-45F}), ElementsAre(1, 2, 3));
  EXPECT_EQ(token_in(ask({-1, -0.0F, 0}, {})), 1);
}

TEST(Sampler, NeverDrawsAPaddingIdButScoresAgainstIt) {
  const std::vector<float> logits = {0, 1, 9};
  Sampler sampler(3, 2, 1);
  for (int position = 0; position < 100; ++position) {
    EXPECT_LT(token_in(ask(sampler, logits, {.position = position, .temperature = 1, .top_k = 2})), 2);
  }
  const Logprob chosen = ask(sampler, logits, {.top = 0}).logprobs.chosen;
  EXPECT_EQ(chosen.token, 1);
  EXPECT_EQ(chosen.rank, 2);
}

TEST(Sampler, PenaltiesCountTheHistoryAndEveryLaterDraw) {
  const std::vector<float> logits = {4, 3.5F, 3.2F, 0};
  Sampler sampler(4, 4, 2);
  const auto draws = [&](const History& history, SampleRequest query) {
    sampler.set_history(history);
    query.slot = history.slot;
    std::vector<Token> tokens;
    for (int i = 0; i < 4; ++i) {
      tokens.push_back(token_in(ask(sampler, logits, query)));
      EXPECT_EQ(sampler.last_drawn(history.slot), tokens.back());
    }
    return tokens;
  };
  EXPECT_THAT(draws({.slot = 1, .prompt = {0}}, {.presence_penalty = 1}), ElementsAre(0, 1, 2, 0));
  EXPECT_THAT(draws({.slot = 1, .output = {0, 0}}, {.frequency_penalty = 1}), ElementsAre(1, 2, 1, 2));
  EXPECT_THAT(draws({.slot = 0, .prompt = {0}}, {.repetition_penalty = 2}), ElementsAre(1, 2, 0, 0));
  EXPECT_THAT(draws({.slot = 0, .output = {0}}, {}), ElementsAre(0, 0, 0, 0));
}

TEST(Sampler, ABiasComesBeforeThePenalties) {
  Sampler sampler(3, 3, 1);
  sampler.set_history({.prompt = {1}, .logit_bias = {{0, -1}, {1, 4}}});
  EXPECT_EQ(token_in(ask(sampler, {5, 2, 0}, {.biased = true})), 1);
  EXPECT_EQ(token_in(ask(sampler, {5, 2, 0}, {.repetition_penalty = 2, .biased = true})), 0);
}

TEST(Sampler, AMaskedDrawIsADrawFromTheAllowedTokens) {
  std::mt19937 random(7);
  Sampler sampler(64, 64, 1);
  for (int trial = 0; trial < 500; ++trial) {
    const std::array<std::uint32_t, 3> masks = {0, static_cast<std::uint32_t>(random()), 1U << (random() % 32)};
    std::vector<float> logits = test::random_logits(random, 64);
    SampleRequest query = test::random_draw(random);
    query.mask = 1;
    const Token masked = token_in(sampler.sample(logits.data(), 0, std::span(&query, 1), masks.data()).front());
    for (Token token = 0; token < 64; ++token) logits[token] -= allows(&masks[1], token) ? 0 : 1e9F;
    ASSERT_EQ(masked, reference_draw(logits, query)) << trial;
  }
}

TEST(Sampler, LogprobsAreRawAndTiesRankByLowerId) {
  const std::vector<float> logits = logits_for({0.2F, 0.5F, 0.1F, 0.2F});
  const auto is = [](Token token, float probability, int rank) {
    return testing::FieldsAre(token, testing::FloatNear(std::log(probability), 1e-6F), rank);
  };
  Sampler sampler(4, 4, 1);
  sampler.set_history({.output = {1}});
  const SampleResult drawn = ask(sampler, logits, {.top = 2, .temperature = 0.01F, .top_k = 1, .presence_penalty = 2});
  EXPECT_THAT(drawn.logprobs.chosen, is(0, 0.2F, 2));
  EXPECT_THAT(drawn.logprobs.top, ElementsAre(is(1, 0.5F, 1), is(0, 0.2F, 2)));

  const SampleResult scored = ask(sampler, logits, {.target = 3, .top = 0});
  EXPECT_THAT(scored.logprobs.chosen, is(3, 0.2F, 3));
  EXPECT_TRUE(scored.logprobs.top.empty());
  EXPECT_EQ(sampler.last_drawn(0), 0);
  EXPECT_THAT(top_logprobs(logits, 4), ElementsAre(is(1, 0.5F, 1), is(0, 0.2F, 2), is(3, 0.2F, 3), is(2, 0.1F, 4)));
}

TEST(Sampler, ANonFiniteRowFailsAlone) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    const std::vector<float> logits = {1, bad, 0, /* padding */ NAN, 1, 2, 0};
    const std::vector<SampleRequest> queries = {{.slot = 0, .top = 1, .temperature = 1, .top_p = 0.5F}, {.slot = 1}};
    const std::vector<SampleResult> answers = Sampler(3, 3, 2).sample(logits.data(), 4, queries);
    EXPECT_FALSE(answers[0].finite);
    EXPECT_EQ(token_in(answers[0]), 0);
    EXPECT_TRUE(answers[1].finite);
    EXPECT_EQ(token_in(answers[1]), 1);
  }
}

}  // namespace
}  // namespace halfweight::sampling
