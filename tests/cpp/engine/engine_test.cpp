#include "halfweight/engine.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "engine/loading.h"
#include "engine/on_each_device.h"
#include "engine/refusal.h"

namespace halfweight {
namespace {

using test::refuses;
using testing::Contains;
using testing::HasSubstr;
using testing::SizeIs;

/// Between log-probabilities from steps of different shapes, which round their bfloat16 activations differently.
constexpr float kTolerance = 0.08F;

std::vector<Token> prompt_of(int length, Token first = 3) {
  std::vector<Token> prompt(length);
  std::iota(prompt.begin(), prompt.end(), first);
  return prompt;
}

class TinyEngine : public test::OnEachDevice {
 protected:
  Engine load(const EngineOptions& options = {}, int token_count = 0) {
    return Engine(folder(), on_device(options), token_count);
  }

  /// This engine starts every request that fits for now, so it has to preempt in a small cache.
  Engine load_without_forecast(const EngineOptions& options) {
    LoadedModel model = load_model(folder(), on_device(options), 0, {});
    model.scheduling.forecast_steps = 0;
    return Engine(std::move(model));
  }
};

TEST_P(TinyEngine, ReportsWhatItSettledOn) {
  const Engine engine = load({.kv_cache_tokens = 100});
  const EngineInfo& info = engine.info();
  EXPECT_EQ(info.device, GetParam());
  EXPECT_EQ(info.vocab_size, 200);
  EXPECT_EQ(info.kv_cache_tokens, 112);
  EXPECT_EQ(info.max_model_len, 112);
  EXPECT_EQ(info.dense_step_weight_bytes, 2 * 96 * ((2 * (256 + 128 + (3 * 160))) + 200));
  EXPECT_THAT(info.eos_token_ids, testing::ElementsAre(2));
  EXPECT_THAT(info.notices, Contains(HasSubstr("capped at 112 of the model's 512")));
}

TEST_P(TinyEngine, AnFp8CacheTakesAboutHalfTheBytesAndAPrefixHitChangesNothing) {
  if (GetParam() != Device::kCpu) GTEST_SKIP() << "only the CPU's results are the same in steps of all shapes";
  Engine engine = load({.kv_cache_tokens = 128, .kv_cache_dtype = KvCacheDType::kFp8});
  EXPECT_LT(engine.info().kv_bytes_per_token, 0.52 * load({.kv_cache_tokens = 128}).info().kv_bytes_per_token);
  const SamplingParams params{.max_tokens = 1, .seed = 1, .logprobs = 0};
  const Output miss = engine.generate({prompt_of(50)}, params).front();
  const Output hit = engine.generate({prompt_of(50)}, params).front();
  EXPECT_EQ(hit.cached_tokens, 48);
  EXPECT_EQ(hit.logprobs.at(0).chosen.logprob, miss.logprobs.at(0).chosen.logprob);
}

TEST_P(TinyEngine, DecodingInACrowdedCacheAgreesWithScoringTheTextInOnePass) {
  const std::vector prompts = {prompt_of(1), prompt_of(45), prompt_of(16, 50), prompt_of(17, 90), prompt_of(3, 9)};
  const std::vector<Output> outputs =
      load({.kv_cache_tokens = 128, .max_num_seqs = 4, .max_num_batched_tokens = 11})
          .generate(prompts, {.max_tokens = 40, .seed = 1, .ignore_eos = true, .logprobs = 0, .prompt_logprobs = 0});

  Engine scorer = load();
  for (std::size_t i = 0; i < prompts.size(); ++i) {
    const Output& output = outputs[i];
    ASSERT_THAT(output.tokens, SizeIs(40));
    EXPECT_EQ(output.finish_reason, FinishReason::kLength);
    std::vector<Token> text = prompts[i];
    text.insert(text.end(), output.tokens.begin(), output.tokens.end());
    std::vector<PositionLogprobs> ours = output.prompt_logprobs;
    ours.insert(ours.end(), output.logprobs.begin(), output.logprobs.end());

    const auto expected = scorer.generate({text}, {.max_tokens = 1, .prompt_logprobs = 0}).front().prompt_logprobs;
    ASSERT_THAT(ours, SizeIs(text.size() - 1));
    ASSERT_THAT(expected, SizeIs(text.size() - 1));
    for (std::size_t j = 0; j < ours.size(); ++j) {
      EXPECT_EQ(ours[j].chosen.token, text[j + 1]);
      EXPECT_NEAR(ours[j].chosen.logprob, expected[j].chosen.logprob, kTolerance) << i << ", " << j;
    }
  }
}

TEST_P(TinyEngine, MinTokensHoldsOffTheEndAcrossDraftsAndPreemptions) {
  for (const int drafts : {0, 7}) {
    Engine engine = load_without_forecast({.kv_cache_tokens = 192, .num_speculative_tokens = drafts});
    const Token end = engine.info().eos_token_ids.at(0);
    std::vector<Token> expected(100, 4);
    expected.push_back(end);
    const SamplingParams params{.max_tokens = 110, .logit_bias = {{4, 50.0F}, {end, 100.0F}}, .min_tokens = 100};
    for (const Output& output : engine.generate({prompt_of(5), prompt_of(6, 20), prompt_of(7, 40)}, params)) {
      EXPECT_EQ(output.tokens, expected);
      EXPECT_EQ(output.finish_reason, FinishReason::kStop);
    }
    EXPECT_GT(engine.metrics().preemptions, 0);
    EXPECT_EQ(engine.metrics().accepted_tokens > 0, drafts > 0);
  }
}

TEST_P(TinyEngine, PrefixHitsAndPreemptionStayWithinRoundingOfALoneRun) {
  for (const int window : {0, 20}) {
    test::write_tiny_checkpoint(folder(), {.family = "mistral", .window = window});
    std::vector<std::vector<Token>> prompts;
    for (const int length : {70, 64, 65, 33, 70, 17}) prompts.push_back(prompt_of(length));
    Engine engine =
        load_without_forecast({.kv_cache_tokens = 176, .max_num_batched_tokens = 40, .max_mixed_tokens = 9});
    const std::vector<Output> outputs = engine.generate(
        prompts, {.max_tokens = 40, .frequency_penalty = 1, .seed = 1, .ignore_eos = true, .logprobs = 0});
    EXPECT_GT(engine.metrics().preemptions, 0);
    EXPECT_EQ(engine.metrics().used_pages, 0);
    EXPECT_EQ(outputs[2].cached_tokens, 64);

    Engine alone = load({.kv_cache_tokens = 176, .enable_prefix_caching = false});
    for (std::size_t i = 0; i < prompts.size(); ++i) {
      std::vector<Token> text = prompts[i];
      text.insert(text.end(), outputs[i].tokens.begin(), outputs[i].tokens.end());
      const auto expected = alone.generate({text}, {.max_tokens = 1, .prompt_logprobs = 0}).front().prompt_logprobs;
      ASSERT_THAT(outputs[i].logprobs, SizeIs(40));
      for (std::size_t j = 0; j < 40; ++j) {
        EXPECT_NEAR(outputs[i].logprobs[j].chosen.logprob, expected[prompts[i].size() - 1 + j].chosen.logprob,
                    kTolerance)
            << window << ", " << i << ", " << j;
      }
    }
  }
}

TEST_P(TinyEngine, DraftsStayWithinRoundingOfScoringTheTextInOnePass) {
  // The biases keep the text to three tokens, so that drafts are common, and some of them right.
  const SamplingParams params{.max_tokens = 90,
                              .temperature = 20,
                              .top_k = 3,
                              .seed = 1,
                              .ignore_eos = true,
                              .logprobs = 0,
                              .logit_bias = {{5, 100}, {6, 60}, {7, 50}}};
  for (const auto& [window, batch] : {std::pair{0, 1}, {0, 3}, {3, 2}}) {
    SCOPED_TRACE(testing::Message() << "window " << window << ", batch " << batch);
    test::write_tiny_checkpoint(folder(), {.family = "mistral", .window = window});
    std::vector<std::vector<Token>> prompts = {prompt_of(150), prompt_of(1), prompt_of(30, 9)};
    prompts.resize(batch);
    Engine engine = load(
        {.kv_cache_tokens = 512, .max_num_seqs = batch, .enable_prefix_caching = false, .num_speculative_tokens = 7});
    const std::vector<Output> outputs = engine.generate(prompts, params);
    const EngineMetrics metrics = engine.metrics();
    EXPECT_GT(metrics.accepted_tokens, 10);
    EXPECT_GT(metrics.drafted_tokens, metrics.accepted_tokens + 10);
    EXPECT_EQ(metrics.used_pages, 0);

    const std::vector<Output> again = engine.generate(prompts, params);
    for (int i = 0; i < batch; ++i) {
      std::vector<Token> text = prompts[i];
      text.insert(text.end(), outputs[i].tokens.begin(), outputs[i].tokens.end());
      const auto expected = engine.generate({text}, {.max_tokens = 1, .prompt_logprobs = 0}).front().prompt_logprobs;
      ASSERT_THAT(outputs[i].logprobs, SizeIs(90));
      for (std::size_t j = 0; j < 90; ++j) {
        const float logprob = outputs[i].logprobs[j].chosen.logprob;
        ASSERT_NEAR(logprob, expected[prompts[i].size() - 1 + j].chosen.logprob, kTolerance) << i << ", " << j;
        ASSERT_EQ(logprob, again[i].logprobs[j].chosen.logprob) << i << ", " << j;
      }
    }
  }
}

TEST_P(TinyEngine, MasksAndBiasesSteerTheirOwnRequestsAlone) {
  Engine engine = load({.kv_cache_tokens = 256});
  const SamplingParams masked{.max_tokens = 6, .ignore_eos = true, .constrained = true};
  const RequestId first =
      engine.add(std::array{Request{.prompt = prompt_of(5), .params = masked, .n = 2},
                            Request{.prompt = prompt_of(5), .params = {.max_tokens = 6, .logit_bias = {{77, 100}}}}});
  std::array<std::vector<Token>, 3> texts;
  const auto allow_next = [&](RequestId request) {
    std::array<std::uint32_t, 6> mask{};
    mask.at(texts.at(request - first).size()) = 8U << static_cast<unsigned>(request - first);
    engine.allow(request, mask);
  };
  allow_next(first);
  allow_next(first + 1);
  while (engine.busy()) {
    for (const Output& output : engine.step()) {
      texts.at(output.request - first).push_back(output.tokens.at(0));
      if (output.finish_reason == FinishReason::kNone) allow_next(output.request);
    }
  }
  EXPECT_THAT(texts[0], testing::ElementsAre(3, 35, 67, 99, 131, 163));
  EXPECT_THAT(texts[1], testing::ElementsAre(4, 36, 68, 100, 132, 164));
  EXPECT_EQ(texts[2], std::vector<Token>(6, 77));
}

TEST_P(TinyEngine, GreedyTakesTheTopOfAWholeDistribution) {
  const Output output = load().generate({prompt_of(5)}, {.temperature = 0, .logprobs = kAllLogprobs}).front();
  ASSERT_THAT(output.logprobs, SizeIs(output.tokens.size()));
  for (const auto& [chosen, top] : output.logprobs) {
    ASSERT_THAT(top, SizeIs(200));
    EXPECT_EQ(chosen.rank, 1);
    EXPECT_EQ(chosen.token, top.front().token);
    double sum = 0;
    for (const Logprob& entry : top) sum += std::exp(entry.logprob);
    EXPECT_NEAR(sum, 1, 1e-5);
  }
}

TEST_P(TinyEngine, ASeedRepeatsATextAndNoSeedDoesNot) {
  Engine engine = load();
  const auto text = [&](std::optional<std::uint64_t> seed) {
    return engine.generate({prompt_of(5)}, {.top_p = 0.9F, .seed = seed, .ignore_eos = true}).front().tokens;
  };
  EXPECT_EQ(text(7), text(7));
  EXPECT_NE(text(7), text(8));
  EXPECT_NE(text(std::nullopt), text(std::nullopt));
}

TEST_P(TinyEngine, StopsAtEosAtAStopIdAndAtTheEndOfTheContext) {
  Engine engine = load({.max_model_len = 200}, 4);
  const auto run = [&](bool ignore_eos, const std::vector<Token>& stops) {
    return engine
        .generate({prompt_of(5)}, {.max_tokens = std::nullopt,
                                   .temperature = 9,
                                   .seed = 1,
                                   .stop_token_ids = stops,
                                   .ignore_eos = ignore_eos})
        .front();
  };
  const Output whole = run(true, {});
  EXPECT_EQ(whole.finish_reason, FinishReason::kLength);
  EXPECT_THAT(whole.tokens, SizeIs(195));
  EXPECT_THAT(std::set(whole.tokens.begin(), whole.tokens.end()), testing::ElementsAre(0, 1, 2, 3));
  for (const auto& [output, last] : {std::pair(run(false, {}), 2), std::pair(run(true, {3}), 3)}) {
    EXPECT_EQ(output.finish_reason, FinishReason::kStop);
    EXPECT_EQ(output.tokens, std::vector(whole.tokens.begin(), std::ranges::find(whole.tokens, last) + 1));
  }
}

TEST_P(TinyEngine, PenaltiesSeeThePromptAndTheOutput) {
  // A huge repetition penalty leaves a token that has appeared no chance beside any positive logit.
  std::vector<Token> text = prompt_of(20);
  const SamplingParams params{.max_tokens = 30, .temperature = 0, .repetition_penalty = 1e6F, .ignore_eos = true};
  const Output output = load().generate({text}, params).front();
  text.insert(text.end(), output.tokens.begin(), output.tokens.end());
  EXPECT_THAT(std::set(text.begin(), text.end()), SizeIs(50));
}

TEST_P(TinyEngine, AnAbortOrARefusalLeavesItAsItWas) {
  Engine engine = load({.kv_cache_tokens = 64, .enable_prefix_caching = false});
  const SamplingParams params{.max_tokens = 20, .temperature = 0, .ignore_eos = true};
  const std::vector<Token> before = engine.generate({prompt_of(40)}, params).front().tokens;

  const RequestId request = engine.add(prompt_of(40, 70), params);
  EXPECT_THAT(engine.step(), SizeIs(1));
  EXPECT_THAT([&] { engine.generate({prompt_of(1)}, params); }, refuses("idle"));
  engine.abort(request);
  engine.abort(request);
  EXPECT_THAT([&] { engine.generate({prompt_of(1), prompt_of(64)}, params); }, refuses("the context holds 64"));
  EXPECT_FALSE(engine.busy());
  EXPECT_EQ(engine.generate({prompt_of(40)}, params).front().tokens, before);
}

TEST_P(TinyEngine, AnOverflowFailsItsRequestAloneAndLeavesNoTraceInTheCache) {
  // Only this token has a first channel, and the first layer's values turn that channel into more than float16 holds.
  constexpr Token kOverflowing = 150;
  const test::TinySpec spec{.dtype = DType::kFloat16};
  const auto tensors = test::tiny_tensors(spec);
  std::vector<float>& embedding = tensors->values("model.embed_tokens.weight");
  std::vector<float>& values = tensors->values("model.layers.0.self_attn.v_proj.weight");
  for (std::size_t i = 0; i < embedding.size(); i += spec.hidden_size) embedding[i] = 0;
  embedding[std::size_t{kOverflowing} * spec.hidden_size] = 100;
  for (std::size_t i = 0; i < values.size(); i += spec.hidden_size) values[i] = 60'000;
  test::write_tiny_checkpoint(folder(), spec, *tensors);

  Engine engine = load({.kv_cache_tokens = 64}, kOverflowing);
  const SamplingParams params{.max_tokens = 8, .temperature = 0, .ignore_eos = true};
  const std::vector<Output> outputs = engine.generate({std::vector(30, kOverflowing), prompt_of(3)}, params);
  EXPECT_EQ(outputs[0].finish_reason, FinishReason::kError);
  EXPECT_THAT(outputs[0].error, HasSubstr("--dtype bfloat16"));
  EXPECT_THAT(outputs[0].tokens, SizeIs(0));
  EXPECT_THAT(outputs[1].tokens, SizeIs(8));
  for (const Output& output : engine.generate({prompt_of(2), prompt_of(19)}, params)) {
    EXPECT_EQ(output.finish_reason, FinishReason::kLength);
  }

  std::vector<Token> spoiled = prompt_of(20, 40);
  spoiled.push_back(kOverflowing);
  const std::vector<Output> sharing = engine.generate({spoiled, prompt_of(20, 40)}, params);
  EXPECT_EQ(sharing[0].finish_reason, FinishReason::kError);
  EXPECT_EQ(sharing[1].finish_reason, FinishReason::kLength);
}

INSTANTIATE_TEST_SUITE_P(Devices, TinyEngine, testing::ValuesIn(test::kDevices), test::device_name);

}  // namespace
}  // namespace halfweight
