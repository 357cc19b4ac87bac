#include "engine/scheduler.h"

#include <gmock/gmock.h>

#include <map>
#include <random>
#include <tuple>

#include "engine/rig.h"
#include "sampling/random_samples.h"

namespace halfweight::test {
namespace {

using testing::ElementsAre;
using testing::SizeIs;

SamplingParams random_params(std::mt19937& random) {
  using Count = std::optional<int>;
  const SampleRequest filters = random_draw(random);
  return {.max_tokens = one_of<Count>(random, {1, 2, 17, 40, std::numeric_limits<int>::max(), std::nullopt}),
          .temperature = filters.temperature,
          .top_k = filters.top_k,
          .top_p = filters.top_p,
          .min_p = filters.min_p,
          .presence_penalty = one_of(random, {0.0F, 0.0F, 1.0F}),
          .frequency_penalty = one_of(random, {0.0F, 0.0F, 0.4F}),
          .repetition_penalty = one_of(random, {1.0F, 1.0F, 1.5F}),
          .seed = filters.seed,
          .stop_token_ids = one_of<std::vector<Token>>(random, {{}, {}, {9, 3}}),
          .ignore_eos = random() % 2 == 0,
          .logprobs = one_of<Count>(random, {std::nullopt, 0, 3}),
          .prompt_logprobs = one_of<Count>(random, {std::nullopt, std::nullopt, 0, 2}),
          .logit_bias = one_of<std::vector<std::pair<Token, float>>>(random, {{}, {}, {{4, 2.0F}, {7, -9.0F}}}),
          .constrained = random() % 5 == 0};
}

/// Narrows the draws to a few tokens, so that the text repeats itself and drafts are right by any pattern.
void make_repetitive(SamplingParams& params, std::mt19937& random) {
  params.logit_bias = {{4, 20.0F}, {5, one_of(random, {0.0F, 18.0F, 20.0F})}, {9, 17.0F}};
  if (random() % 4 != 0) params.presence_penalty = params.frequency_penalty = 0, params.repetition_penalty = 1;
}

constexpr BackendOptions kRoomy{.max_slots = 4, .max_tokens = 8, .max_samples = 4, .max_positions = 64};

/// The parameter is the pipeline's depth.
class Scheduling : public testing::TestWithParam<int> {};

TEST_P(Scheduling, EveryRequestGetsWhatItWouldGetAlone) {
  std::int64_t preemptions = 0;
  std::int64_t hits = 0;
  std::int64_t accepted = 0;
  std::int64_t rejected = 0;
  for (unsigned seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937 random(seed);
    const int slots = one_of(random, {1, 3, 8});
    const bool speculates = seed % 3 == 0;
    BackendOptions bounds{.max_slots = slots,
                          .max_tokens = slots + one_of(random, {0, 5, 100}),
                          .max_samples = slots + one_of(random, {0, 7}),
                          .max_positions = one_of(random, {2, 33, 64, 100})};
    CachePolicy policy;
    if (seed >= 300) {
      bounds.max_positions = one_of(random, {33, 100, 200});
      policy = {.full = one_of(random, {0, 1, 1, 2}),
                .windowed = one_of(random, {1, 3}),
                .window = one_of(random, {2, 16, 17, 40}),
                .step_tokens = bounds.max_tokens,
                .alignment = one_of(random, {16, 32})};
    }
    if (speculates) bounds.max_verified_tokens = std::min(bounds.max_tokens, bounds.max_samples);
    const int pages = static_cast<int>(policy.pages_for(bounds.max_positions)) + one_of(random, {0, 2, 5, 50});
    Rig rig(bounds, pages, GetParam(),
            {.cache = policy,
             .prefix_caching = seed % 4 != 0,
             .mixed_tokens = one_of(random, {0, 1, 20}),
             .attention_cost = 0.02,
             .token_multiple = seed % 5 == 0 ? one_of(random, {3, 8}) : 1,
             .rests_excess = true,
             .forecast_steps = seed % 7 < 2 ? 40 : 0,
             .draft_tokens = speculates ? one_of(random, {1, 3, 7}) : 0});
    std::vector<Token> common(bounds.max_positions);
    for (Token& token : common) token = static_cast<Token>(random() % kPoison);

    std::map<RequestId, Transcript> expected;
    for (int i = 0; i < 12; ++i) {
      std::vector<Token> prompt(1 + (random() % std::min(bounds.max_positions - 1, one_of(random, {18, 200}))));
      for (Token& token : prompt) token = random() % 300 == 0 ? kPoison : static_cast<Token>(random() % kPoison);
      std::copy_n(common.begin(), random() % (prompt.size() + 1), prompt.begin());
      if (random() % 10 == 0) prompt.back() = kPoison;
      SamplingParams params = random_params(random);
      params.min_tokens = std::min(one_of(random, {0, 0, 1, 12}), params.max_tokens.value_or(12));
      if (speculates) make_repetitive(params, random);
      const int completions = one_of(random, {1, 1, 1, 2, 5});
      const RequestId first = rig.add_group(
          {{.prompt = prompt, .params = params, .n = completions, .cache_salt = one_of(random, {"", "", "a"})}});
      for (RequestId id = first; id < rig.next_id; ++id, ++*params.seed, params.prompt_logprobs.reset()) {
        expected[id] = run_alone(prompt, params, bounds.max_positions);
      }
      for (int steps = one_of(random, {0, 0, 1, 12}); steps > 0; --steps) rig.step();
      if (random() % 5 == 0) {
        const auto victim = static_cast<RequestId>(random() % rig.next_id);
        rig.scheduler.remove(victim);
        expected[victim] = rig.transcripts[victim];
      }
    }
    rig.drain();
    for (const auto& [id, transcript] : expected) EXPECT_EQ(rig.transcripts[id].fields(), transcript.fields()) << id;
    const EngineMetrics metrics = rig.scheduler.metrics();
    EXPECT_EQ(metrics.used_pages + metrics.running + metrics.waiting, 0);
    preemptions += metrics.preemptions;
    hits += metrics.cached_prompt_tokens;
    accepted += metrics.accepted_tokens;
    rejected += metrics.drafted_tokens - metrics.accepted_tokens;
  }
  EXPECT_GT(preemptions, 50);
  EXPECT_GT(hits, 1000);
  EXPECT_GT(accepted, 500);
  EXPECT_GT(rejected, 500);
}

TEST_P(Scheduling, ComputesNothingPastAKnownLength) {
  Rig rig(kRoomy, 8, GetParam());
  rig.add({1, 2, 3}, exactly(3));
  rig.drain();
  EXPECT_THAT(rig.backend.steps(), ElementsAre(SizeIs(3), SizeIs(1), SizeIs(1)));
}

TEST_P(Scheduling, ALongPromptDoesNotStallDecoding) {
  Rig rig(kRoomy, 8, GetParam());
  const RequestId first = rig.add({1}, exactly(30));
  const RequestId second = rig.add(std::vector<Token>(49, 5), exactly(1));
  for (int steps = 1; steps <= 7; ++steps) {
    rig.step();
    EXPECT_THAT(rig.transcripts[first].tokens, SizeIs(steps));
    EXPECT_THAT(rig.transcripts[second].tokens, SizeIs(steps / 7));
  }
}

TEST_P(Scheduling, PreemptsAndRecomputesWhenPagesRunOut) {
  Rig rig(kRoomy, 5, GetParam());
  SamplingParams params = exactly(60);
  params.frequency_penalty = 1;
  const std::array ids = {rig.add({1, 2}, params), rig.add({1, 2}, params)};
  rig.drain();
  for (const RequestId id : ids) EXPECT_EQ(rig.transcripts[id].fields(), run_alone({1, 2}, params, 64).fields());
  EXPECT_EQ(rig.computed(), (2 * 61) + (2 * kPageTokens));  // The younger lost two pages, once.
}

constexpr BackendOptions kWide{.max_slots = 4, .max_tokens = 200, .max_samples = 4, .max_positions = 512};

TEST_P(Scheduling, PromptChunksShrinkWithTheirCostWhileARequestDecodes) {
  Rig rig(kWide, 64, GetParam(), {.mixed_tokens = 40, .attention_cost = 0.01});
  rig.add({1}, exactly(9));
  rig.add(std::vector<Token>(500, 5), exactly(1));
  rig.drain();
  std::vector<std::size_t> sizes;
  for (const auto& tokens : rig.backend.steps()) sizes.push_back(tokens.size());
  // Nobody decodes during the first step. At position 199 a token costs 2.99, so 13 fit beside the decoded one.
  EXPECT_THAT(std::span(sizes).first(4), ElementsAre(200, 14, 13, 13));
  EXPECT_EQ(std::ranges::count(sizes, 200), 2);  // Again once the first request has ended.
}

TEST_P(Scheduling, PromptTokensWaitAFewStepsForAWholeTileWhileRequestsQueue) {
  Rig rig({.max_slots = 8, .max_tokens = 200, .max_samples = 8, .max_positions = 512}, 64, GetParam(),
          {.token_multiple = 8});
  for (int i = 0; i < 7; ++i) rig.add({1}, exactly(12));
  for (int i = 0; i < 2; ++i) rig.add(std::vector<Token>(24, 5), exactly(1));
  rig.drain();
  std::vector<std::size_t> sizes;
  for (const auto& tokens : rig.backend.steps()) sizes.push_back(tokens.size());
  // The first prompt's last 7 tokens find no others to share a tile with. Nothing queues behind the second prompt.
  EXPECT_THAT(std::span(sizes).first(6), ElementsAre(24, 8, 8, 8, 8, 7 + 3));
  EXPECT_EQ(std::ranges::count(sizes, 7 + 24), 1);
}

TEST_P(Scheduling, PromptTokensDoNotWaitForATileThatTheBudgetCannotFill) {
  Rig rig({.max_slots = 8, .max_tokens = 15, .max_samples = 8, .max_positions = 512}, 64, GetParam(),
          {.token_multiple = 8});
  for (int i = 0; i < 7; ++i) rig.add({1}, exactly(12));
  rig.add(std::vector<Token>(200, 5), exactly(1));
  rig.drain();
  // Cutting a step to 8 tokens would leave the prompt 1 of its 8.
  for (int step = 0; step < 10; ++step) EXPECT_THAT(rig.backend.steps()[step], SizeIs(15)) << step;
}

TEST_P(Scheduling, AFewDecodingRequestsPastAWholeTileTakeTurnsToRest) {
  for (const auto& [batch, step_size] : {std::pair{10, 8}, {12, 12}}) {
    Rig rig({.max_slots = 16, .max_tokens = 200, .max_samples = 16, .max_positions = 512}, 64, GetParam(),
            {.token_multiple = 8, .rests_excess = true});
    for (int i = 0; i < batch; ++i) rig.add({1}, exactly(40));
    for (int step = 0; step < 20; ++step) rig.step();
    EXPECT_THAT(rig.backend.steps(), testing::Each(SizeIs(step_size)));
    for (int i = 0; i < batch; ++i) EXPECT_THAT(rig.transcripts[i].tokens, SizeIs(20 * step_size / batch));
  }
}

TEST_P(Scheduling, ShortAndLongPromptsDoNotStarveEachOther) {
  Rig rig({.max_slots = 4, .max_tokens = 20, .max_samples = 4, .max_positions = 512}, 64, GetParam());
  const RequestId longest = rig.add(std::vector<Token>(400, 5), exactly(1));
  const RequestId first_short = rig.add(std::vector<Token>(10, 6), exactly(1));
  for (int steps = 1; steps <= 40; ++steps) {
    rig.add(std::vector<Token>(15, 6), exactly(1));
    rig.step();
    EXPECT_THAT(rig.transcripts[first_short].tokens, SizeIs(1));
  }
  EXPECT_THAT(rig.transcripts[longest].tokens, SizeIs(1));
}

TEST_P(Scheduling, ACommonPrefixIsComputedOnceEvenInOneBatch) {
  Rig rig(kWide, 64, GetParam(), {.prefix_caching = true});
  const std::vector<Token> prompt(50, 5);
  for (int i = 0; i < 4; ++i) rig.add(prompt, exactly(20));
  rig.drain();
  EXPECT_EQ(rig.computed(), 48 + (4 * (2 + 19)));

  std::vector<Token> next_turn = prompt;
  next_turn.insert(next_turn.end(), rig.transcripts[0].tokens.begin(), rig.transcripts[0].tokens.end());
  EXPECT_EQ(rig.cached_tokens(next_turn), 64);
  EXPECT_EQ(rig.cached_tokens(std::vector<Token>(48, 5)), 32);  // The last token is always computed.
  next_turn.front() = 6;
  EXPECT_EQ(rig.cached_tokens(next_turn), 0);
}

TEST_P(Scheduling, OnlyEqualSaltsShareTheCache) {
  Rig rig(kWide, 64, GetParam(), {.prefix_caching = true});
  const std::vector<Token> prompt(33, 5);
  const std::array<std::string, 5> salts = {"", "a", "b", std::string("a\0", 2), std::string(kMaxCacheSaltBytes, 'a')};
  for (const std::string& salt : salts) EXPECT_EQ(rig.cached_tokens(prompt, salt), 0);
  for (const std::string& salt : salts) EXPECT_EQ(rig.cached_tokens(prompt, salt), 32);

  // Nor does a request wait for the pages of another salt, which its latency would show.
  const RequestId first = rig.add_group({{.prompt = prompt, .params = exactly(1), .cache_salt = "c"},
                                         {.prompt = prompt, .params = exactly(1), .cache_salt = "d"}});
  EXPECT_EQ(rig.steps_to_first_token(first + 1), 1);
}

TEST(PrefixCache, KeepsASaltNoLongerThanItsPage) {
  PageCache pages(1);
  const std::array<Token, kPageTokens> tokens{};
  const auto salt = std::make_shared<const std::string>("salt");
  const BundleId page = pages.take(BundleKind::kFull);
  pages.publish(page, {.salt = salt}, tokens);
  pages.give_back(page);
  EXPECT_EQ(salt.use_count(), 2);
  pages.take(BundleKind::kFull);
  EXPECT_EQ(salt.use_count(), 1);
}

TEST_P(Scheduling, TheLeastRecentlyUsedTextIsEvictedFromItsEnd) {
  Rig rig(kRoomy, 6, GetParam(), {.prefix_caching = true});
  const auto cached = [&](Token token) { return rig.cached_tokens(std::vector<Token>(33, token)); };
  EXPECT_THAT((std::array{cached(1), cached(2), cached(1), cached(3), cached(1), cached(2)}),
              ElementsAre(0, 0, 32, 0, 32, 16));
}

TEST_P(Scheduling, AnOverflowDoesNotReachTheRequestsThatShareItsPrefix) {
  Rig rig(kWide, 64, GetParam(), {.prefix_caching = true});
  const std::vector<Token> clean(40, 5);
  std::vector<Token> overflowing = clean;
  overflowing.push_back(kPoison);
  const RequestId culprit = rig.add(overflowing, exactly(9));
  const RequestId victim = rig.add(clean, exactly(9));
  rig.drain();
  EXPECT_EQ(rig.transcripts[culprit].finish_reason, FinishReason::kError);
  EXPECT_EQ(rig.transcripts[victim].fields(), run_alone(clean, exactly(9), 512).fields());
}

constexpr BackendOptions kDrafting{
    .max_slots = 8, .max_tokens = 200, .max_samples = 8, .max_positions = 512, .max_verified_tokens = 8};

/// Draws token 4 alone, or with `rival` 4 and 5 at random.
SamplingParams repeating(int tokens, bool rival = false) {
  SamplingParams params = exactly(tokens);
  params.logit_bias = {{4, 100.0F}, {5, rival ? 100.0F : 0.0F}};
  return params;
}

TEST_P(Scheduling, RightDraftsGiveEightTokensAStepAndNonePastTheLength) {
  Rig rig(kDrafting, 64, GetParam(), {.draft_tokens = 7});
  rig.add(std::vector<Token>(20, 4), repeating(20));
  rig.drain();
  EXPECT_THAT(rig.backend.steps(), ElementsAre(SizeIs(20), SizeIs(8), SizeIs(8), SizeIs(3)));
  EXPECT_EQ(rig.scheduler.metrics().accepted_tokens, 16);
  EXPECT_EQ(rig.scheduler.metrics().drafted_tokens, 16);
}

TEST_P(Scheduling, MinTokensBarsEndingsUpToTheVeryTokenAlsoInsideADraft) {
  for (const Token ending : {kEos, 9}) {
    Rig rig(kDrafting, 64, GetParam(), {.draft_tokens = 7});
    rig.add(std::vector<Token>(20, 4), {.max_tokens = 30,
                                        .seed = 1,
                                        .stop_token_ids = {9},
                                        .logit_bias = {{4, 50.0F}, {ending, 100.0F}},
                                        .min_tokens = 12});
    rig.drain();
    std::vector<Token> expected(12, 4);
    expected.push_back(ending);
    EXPECT_EQ(rig.transcripts[0].tokens, expected);
    EXPECT_EQ(rig.transcripts[0].finish_reason, FinishReason::kStop);
    EXPECT_THAT(rig.backend.steps(), SizeIs(3));
  }
}

TEST_P(Scheduling, AMaskOfOnlyEndingsOverridesMinTokens) {
  Rig rig(kRoomy, 8, GetParam());
  const RequestId id = rig.add({1}, {.seed = 1, .logit_bias = {{kEos, 100.0F}}, .constrained = true, .min_tokens = 9});
  for (const auto& [mask, token] : {std::pair{0b1001U, 3}, {0b0001U, kEos}}) {
    rig.scheduler.allow(id, {mask});
    EXPECT_THAT(rig.scheduler.step().at(0).tokens, ElementsAre(token));
  }
  EXPECT_FALSE(rig.scheduler.busy());
}

TEST_P(Scheduling, DraftsShareTheRowsThatTheBatchLeaves) {
  for (const auto& [batch, tokens_each] : {std::pair{2, 5}, {4, 3}, {8, 2}}) {
    Rig rig(kDrafting, 64, GetParam(), {.draft_tokens = 7});
    for (int i = 0; i < batch; ++i) rig.add(std::vector<Token>(20, 4), repeating(20));
    rig.step();
    rig.step();
    for (int i = 0; i < batch; ++i) EXPECT_THAT(rig.transcripts[i].tokens, SizeIs(tokens_each)) << batch;
  }
}

TEST_P(Scheduling, RejectedTokensNeverReachThePrefixCache) {
  Rig rig(kDrafting, 64, GetParam(), {.prefix_caching = true, .draft_tokens = 7});
  std::vector<Token> text(20, 4);
  rig.add(text, repeating(300, true));
  rig.drain();
  EXPECT_GT(rig.scheduler.metrics().drafted_tokens, rig.scheduler.metrics().accepted_tokens + 50);
  text.insert(text.end(), rig.transcripts[0].tokens.begin(), rig.transcripts[0].tokens.end());
  const RequestId next_turn = rig.add(text, exactly(9));
  rig.drain();
  EXPECT_EQ(rig.scheduler.metrics().cached_prompt_tokens, 304);
  EXPECT_EQ(rig.transcripts[next_turn].fields(), run_alone(text, exactly(9), 512).fields());
}

TEST_P(Scheduling, ADraftThatOverflowsCostsOneStepAndNothingElse) {
  Rig rig(kDrafting, 64, GetParam(), {.prefix_caching = true, .draft_tokens = 7});
  rig.backend.make_drafts_overflow();
  const std::vector<Token> prompt(15, 4);
  rig.add(prompt, repeating(20));
  rig.drain();
  EXPECT_EQ(rig.transcripts[0].fields(), run_alone(prompt, repeating(20), 512).fields());
  EXPECT_THAT(rig.backend.steps(), SizeIs(21));
}

INSTANTIATE_TEST_SUITE_P(Depths, Scheduling, testing::Values(1, 2));

TEST(Pipeline, SubmitsAStepAheadAndDiscardsTheTokenPastAStop) {
  SamplingParams params = exactly(10);
  const Token first = run_alone({1, 2}, params, 64).tokens.front();
  params.stop_token_ids = {first};
  Rig rig(kRoomy, 8, 2);
  const RequestId id = rig.add({1, 2}, params);
  rig.step();
  EXPECT_THAT(rig.backend.steps(), ElementsAre(ElementsAre(1, 2), ElementsAre(kLastDrawn)));
  EXPECT_THAT(rig.transcripts[id].tokens, ElementsAre(first));
  EXPECT_FALSE(rig.scheduler.busy());
  EXPECT_THAT(rig.scheduler.step(), SizeIs(0));
}

TEST(Pipeline, RunsAheadAsEverWhileThereIsNoDraft) {
  Rig plain(kDrafting, 64, 2);
  Rig hopeful(kDrafting, 64, 2, {.draft_tokens = 7});
  for (Rig* rig : {&plain, &hopeful}) {
    rig->add({1, 2, 3, 4, 5, 6}, exactly(20));
    rig->drain();
  }
  EXPECT_EQ(hopeful.backend.steps(), plain.backend.steps());
}

TEST(Pipeline, RunsAConstrainedRowAheadOfItsMaskAndAgainIfTheMaskComesTooLate) {
  Rig rig(kRoomy, 8, 2);
  const RequestId id = rig.add({1, 2}, {.max_tokens = 4, .seed = 1, .constrained = true});
  const auto draw = [&](Token token) {
    rig.scheduler.allow(id, {1U << static_cast<unsigned>(token)});
    EXPECT_THAT(rig.scheduler.step().at(0).tokens, ElementsAre(token));
  };
  draw(5);
  EXPECT_EQ(rig.scheduler.late_draws().without_mask, 1);
  draw(6);
  EXPECT_THAT(rig.scheduler.step(), SizeIs(0));
  EXPECT_THAT(rig.scheduler.step(), SizeIs(0));
  EXPECT_TRUE(rig.scheduler.stalled());
  draw(7);
  draw(8);
  const auto ahead = ElementsAre(kLastDrawn);
  EXPECT_THAT(rig.backend.steps(), ElementsAre(ElementsAre(1, 2), ahead, ahead, ElementsAre(6), ahead));
}

TEST(PromptLookup, FollowsTheLongestRepeatAndTrustsLessAfterFailures) {
  std::vector<Token> text = {7, 1, 2, 3, 8, 9, 1, 2, 3, 5};
  PromptLookup lookup;
  for (Token filler = 100; filler < 5000; ++filler) {
    text.push_back(filler);
    ASSERT_EQ(lookup.search(text), 0);
  }
  text.insert(text.end(), {7, 1, 2, 3});
  ASSERT_EQ(lookup.search(text), 4);
  EXPECT_THAT((std::array{lookup.guess(text, 0), lookup.guess(text, 1)}), ElementsAre(8, 9));
  lookup.learn(0);
  lookup.learn(0);
  EXPECT_EQ(lookup.search(text), 0);
  lookup.learn(1);
  EXPECT_EQ(lookup.search(text), 4);

  text.insert(text.end(), {6, 0, 6, 0, 6, 0, 6});
  ASSERT_EQ(lookup.search(text), 5);
  EXPECT_THAT((std::array{lookup.guess(text, 0), lookup.guess(text, 1), lookup.guess(text, 2)}), ElementsAre(0, 6, 0));
}

}  // namespace
}  // namespace halfweight::test
