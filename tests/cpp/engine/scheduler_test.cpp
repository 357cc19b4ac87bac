#include "engine/scheduler.h"

#include <gmock/gmock.h>

#include <map>
#include <random>
#include <tuple>

#include "engine/mock_backend.h"
#include "sampling/random_queries.h"

namespace halfweight {
namespace {

using test::kMockVocab;
using test::kPoison;
using test::one_of;
using testing::ElementsAre;
using testing::SizeIs;

constexpr Token kEos = 0;

/// An output in a form that can be compared and printed.
struct Transcript {
  std::vector<Token> tokens;
  std::vector<std::tuple<Token, float, int>> logprobs;
  std::vector<std::tuple<Token, float, int>> prompt_logprobs;
  FinishReason finish_reason = FinishReason::kNone;

  void append(const Output& output) {
    EXPECT_EQ(finish_reason, FinishReason::kNone);
    EXPECT_EQ(output.error.empty(), output.finish_reason != FinishReason::kError);
    tokens.insert(tokens.end(), output.tokens.begin(), output.tokens.end());
    flatten(output.logprobs, logprobs);
    flatten(output.prompt_logprobs, prompt_logprobs);
    finish_reason = output.finish_reason;
  }

  [[nodiscard]] auto fields() const { return std::tie(tokens, logprobs, prompt_logprobs, finish_reason); }

  static void flatten(const std::vector<PositionLogprobs>& positions, std::vector<std::tuple<Token, float, int>>& to) {
    for (const auto& [chosen, top] : positions) {
      to.emplace_back(chosen.token, chosen.logprob, chosen.rank);
      for (const Logprob& entry : top) to.emplace_back(entry.token, entry.logprob, entry.rank);
    }
  }
};

/// One request, a token at a time, with no cache.
Transcript run_alone(std::vector<Token> tokens, const SamplingParams& params, int context) {
  sampling::Sampler sampler(kMockVocab, kPoison, 1);
  sampler.set_history({.prompt = tokens});
  Output output;
  const auto ask = [&](std::size_t length, const Query& query) {
    const std::vector<float> logits = test::mock_logits(std::span(tokens).first(length));
    const Answer answer = sampler.answer(logits.data(), 0, std::span(&query, 1)).front();
    if (!answer.finite) std::tie(output.finish_reason, output.error) = std::pair(FinishReason::kError, "overflow");
    return answer.logprobs;
  };
  for (std::size_t i = 1; params.prompt_logprobs && i < tokens.size(); ++i) {
    const PositionLogprobs scores = ask(i, {.target = tokens[i], .top = *params.prompt_logprobs});
    if (output.error.empty()) output.prompt_logprobs.push_back(scores);
  }
  while (output.finish_reason == FinishReason::kNone) {
    const PositionLogprobs drawn = ask(tokens.size(), {.top = params.logprobs.value_or(kNoLogprobs),
                                                       .seed = *params.seed,
                                                       .position = static_cast<int>(tokens.size()),
                                                       .temperature = params.temperature,
                                                       .top_k = params.top_k,
                                                       .top_p = params.top_p,
                                                       .min_p = params.min_p,
                                                       .presence_penalty = params.presence_penalty,
                                                       .frequency_penalty = params.frequency_penalty,
                                                       .repetition_penalty = params.repetition_penalty});
    if (!output.error.empty()) break;
    const Token token = tokens.emplace_back(drawn.chosen.token);
    output.tokens.push_back(token);
    if (params.logprobs) output.logprobs.push_back(drawn);
    if ((token == kEos && !params.ignore_eos) || std::ranges::count(params.stop_token_ids, token) > 0) {
      output.finish_reason = FinishReason::kStop;
    } else if (std::ssize(tokens) == context || std::ssize(output.tokens) == params.max_tokens) {
      output.finish_reason = FinishReason::kLength;
    }
  }
  Transcript transcript;
  transcript.append(output);
  return transcript;
}

struct Rig {
  Rig(const BackendOptions& bounds, int pages, int depth)
      : backend(bounds, depth),
        scheduler(backend,
                  {.backend = bounds, .pages = pages, .eos_token_ids = {kEos}, .overflow_message = "overflow"}) {
    backend.allocate_cache(pages);
  }

  void step() {
    for (const Output& output : scheduler.step()) transcripts[output.request].append(output);
  }

  void drain() {
    for (int steps = 0; scheduler.busy(); ++steps) {
      ASSERT_LT(steps, 100'000) << "no progress";
      step();
    }
  }

  test::MockBackend backend;
  Scheduler scheduler;
  std::map<RequestId, Transcript> transcripts;
};

SamplingParams random_params(std::mt19937& random) {
  using Count = std::optional<int>;
  const Query filters = test::random_draw(random);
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
          .prompt_logprobs = one_of<Count>(random, {std::nullopt, 0, 2})};
}

constexpr BackendOptions kRoomy{.max_slots = 4, .max_tokens = 8, .max_queries = 4, .max_positions = 64};

SamplingParams exactly(int tokens) { return {.max_tokens = tokens, .seed = 1, .ignore_eos = true}; }

/// The parameter is the pipeline's depth.
class Scheduling : public testing::TestWithParam<int> {};

TEST_P(Scheduling, EveryRequestGetsWhatItWouldGetAlone) {
  for (unsigned seed = 0; seed < 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937 random(seed);
    const int slots = one_of(random, {1, 3, 8});
    const BackendOptions bounds{.max_slots = slots,
                                .max_tokens = slots + one_of(random, {0, 5, 100}),
                                .max_queries = slots + one_of(random, {0, 7}),
                                .max_positions = one_of(random, {2, 33, 64, 100})};
    const int pages = ceil_div(bounds.max_positions, kPageTokens) + one_of(random, {0, 2, 5, 50});
    Rig rig(bounds, pages, GetParam());

    std::map<RequestId, Transcript> expected;
    for (int i = 0; i < 20; ++i) {
      std::vector<Token> prompt(1 + (random() % std::min(bounds.max_positions - 1, one_of(random, {18, 100}))));
      for (Token& token : prompt) token = random() % 300 == 0 ? kPoison : static_cast<Token>(random() % kPoison);
      const SamplingParams params = random_params(random);
      expected[rig.scheduler.add(prompt, params)] = run_alone(prompt, params, bounds.max_positions);
      for (int steps = one_of(random, {0, 0, 1, 12}); steps > 0; --steps) rig.step();
      if (random() % 5 == 0) {
        const auto victim = static_cast<RequestId>(random() % (i + 1));
        rig.scheduler.remove(victim);
        expected[victim] = rig.transcripts[victim];
      }
    }
    rig.drain();
    for (const auto& [id, transcript] : expected) EXPECT_EQ(rig.transcripts[id].fields(), transcript.fields()) << id;
    EXPECT_EQ(rig.scheduler.free_pages(), pages);
  }
}

TEST_P(Scheduling, ComputesNothingPastAKnownLength) {
  Rig rig(kRoomy, 8, GetParam());
  rig.scheduler.add({1, 2, 3}, exactly(3));
  rig.drain();
  EXPECT_THAT(rig.backend.steps(), ElementsAre(SizeIs(3), SizeIs(1), SizeIs(1)));
}

TEST_P(Scheduling, ALongPromptDoesNotStallDecoding) {
  Rig rig(kRoomy, 8, GetParam());
  const RequestId first = rig.scheduler.add({1}, exactly(30));
  const RequestId second = rig.scheduler.add(std::vector<Token>(49, 5), exactly(1));
  for (int steps = 1; steps <= 7; ++steps) {
    rig.step();
    EXPECT_THAT(rig.transcripts[first].tokens, SizeIs(steps));
    EXPECT_THAT(rig.transcripts[second].tokens, SizeIs(steps / 7));
  }
}

TEST_P(Scheduling, PreemptsAndRecomputesWhenPagesRunOut) {
  Rig rig(kRoomy, 4, GetParam());
  SamplingParams params = exactly(60);
  params.frequency_penalty = 1;
  const std::array ids = {rig.scheduler.add({1, 2}, params), rig.scheduler.add({1, 2}, params)};
  rig.drain();
  for (const RequestId id : ids) EXPECT_EQ(rig.transcripts[id].fields(), run_alone({1, 2}, params, 64).fields());
  std::size_t computed = 0;
  for (const auto& tokens : rig.backend.steps()) computed += tokens.size();
  EXPECT_EQ(computed, (2 * 61) + (2 * kPageTokens));  // The younger lost two pages, once.
}

INSTANTIATE_TEST_SUITE_P(Depths, Scheduling, testing::Values(1, 2));

TEST(Pipeline, SubmitsAStepAheadAndDiscardsTheTokenPastAStop) {
  SamplingParams params = exactly(10);
  const Token first = run_alone({1, 2}, params, 64).tokens.front();
  params.stop_token_ids = {first};
  Rig rig(kRoomy, 8, 2);
  const RequestId id = rig.scheduler.add({1, 2}, params);
  rig.step();
  EXPECT_THAT(rig.backend.steps(), ElementsAre(ElementsAre(1, 2), ElementsAre(kLastDrawn)));
  EXPECT_THAT(rig.transcripts[id].tokens, ElementsAre(first));
  EXPECT_FALSE(rig.scheduler.busy());
  EXPECT_THAT(rig.scheduler.step(), SizeIs(0));
}

}  // namespace
}  // namespace halfweight
