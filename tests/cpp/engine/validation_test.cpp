#include "engine/validation.h"

#include <cmath>
#include <utility>

#include "engine/refusal.h"

namespace halfweight {
namespace {

using test::refuses;

SamplingParams checked(const std::vector<Token>& prompt, const SamplingParams& params = {}) {
  return checked_request({.prompt = prompt, .params = params}, {.vocab_size = 100, .max_model_len = 8});
}

TEST(Validation, NamesWhatIsWrongWithAPrompt) {
  EXPECT_THAT([] { checked({}); }, refuses("the prompt is empty"));
  EXPECT_THAT([] { checked({1, -1}); }, refuses("token id -1"));
  EXPECT_THAT([] { checked({100}); }, refuses("token id 100"));
  EXPECT_THAT([] { checked(std::vector<Token>(8)); }, refuses("has 8 tokens, but the context holds 8"));
  EXPECT_NO_THROW(checked(std::vector<Token>(7, 99)));
}

TEST(Validation, NamesTheBadParameterAndItsValue) {
  const std::vector<std::pair<SamplingParams, std::string>> cases = {
      {{.max_tokens = 0}, "max_tokens is 0"},
      {{.temperature = -1}, "temperature is -1"},
      {{.temperature = NAN}, "temperature is nan"},
      {{.temperature = INFINITY}, "temperature is inf"},
      {{.top_k = -2}, "top_k is -2"},
      {{.top_p = 0}, "top_p is 0"},
      {{.top_p = 1.5F}, "top_p is 1.5"},
      {{.top_p = NAN}, "top_p is nan"},
      {{.min_p = -0.5F}, "min_p is -0.5"},
      {{.min_p = 2}, "min_p is 2"},
      {{.presence_penalty = 3}, "presence_penalty is 3"},
      {{.frequency_penalty = NAN}, "frequency_penalty is nan"},
      {{.repetition_penalty = 0}, "repetition_penalty is 0"},
      {{.repetition_penalty = INFINITY}, "repetition_penalty is inf"},
      {{.stop_token_ids = {5, 100}}, "stop_token_ids holds the token id 100"},
      {{.logit_bias = {{-1, 1}}}, "logit_bias holds the token id -1"},
      {{.logit_bias = {{100, 1}}}, "logit_bias holds the token id 100"},
      {{.logit_bias = {{1, NAN}}}, "logit_bias is nan"},
      {{.min_tokens = -1}, "min_tokens is -1"},
      {{.max_tokens = 4, .min_tokens = 5}, "min_tokens is 5; it must be at most max_tokens, 4"},
      {{.logprobs = -2}, "logprobs is -2"},
      {{.prompt_logprobs = 101}, "prompt_logprobs is 101"}};
  for (const auto& entry : cases) EXPECT_THAT([&] { checked({1}, entry.first); }, refuses(entry.second));
}

TEST(Validation, MinTokensMustLeaveATokenToDraw) {
  const EngineInfo info{.vocab_size = 5, .token_count = 3, .max_model_len = 8, .eos_token_ids = {1}};
  const auto check = [&](const std::vector<Token>& stops) {
    checked_request({.prompt = {0}, .params = {.stop_token_ids = stops, .min_tokens = 1}}, info);
  };
  EXPECT_THAT([&] { check({2, 0}); }, refuses("every token is a stop token"));
  EXPECT_NO_THROW(check({0, 0, 1, 4}));
}

TEST(Validation, BoundsTheSalt) {
  const Request request{.prompt = {0}, .cache_salt = std::string(kMaxCacheSaltBytes + 1, 's')};
  EXPECT_THAT([&] { checked_request(request, {.vocab_size = 5, .max_model_len = 8}); }, refuses("cache_salt is 1025"));
}

TEST(Validation, PutsParametersInTheFormOfQueries) {
  const SamplingParams params = checked({1}, {.top_k = -1, .logprobs = kAllLogprobs, .prompt_logprobs = 0});
  EXPECT_EQ(params.top_k, 0);
  EXPECT_EQ(params.logprobs, 100);
  EXPECT_EQ(params.prompt_logprobs, 0);
}

TEST(Validation, AMaskMustAllowAKnownToken) {
  EXPECT_THAT(checked_mask(std::array{~0U, ~0U, ~0U}, {.token_count = 34}), testing::ElementsAre(~0U, 3U));
  EXPECT_THAT(checked_mask(std::array{~0U}, {.token_count = 64}), testing::ElementsAre(~0U, 0U));
  EXPECT_THAT([] { checked_mask(std::array{0U, 4U}, {.token_count = 34}); }, refuses("allows none of the 34"));
}

TEST(Validation, NamesTheBadOptionAndItsValue) {
  const std::vector<std::pair<EngineOptions, std::string>> cases = {
      {{.max_model_len = -1}, "max_model_len is -1"},
      {{.kv_cache_tokens = -5}, "kv_cache_tokens is -5"},
      {{.kv_cache_tokens = 1'000'000'000'000}, "kv_cache_tokens is 1000000000000"},
      {{.gpu_memory_utilization = 90}, "gpu_memory_utilization is 90"},
      {{.gpu_memory_utilization = NAN}, "gpu_memory_utilization is nan"},
      {{.max_num_seqs = -1}, "max_num_seqs is -1"},
      {{.max_num_batched_tokens = 1'000'000}, "max_num_batched_tokens is 1000000"}};
  for (const auto& entry : cases) EXPECT_THAT([&] { check_options(entry.first, 0); }, refuses(entry.second));
  EXPECT_THAT([] { check_options({}, -1); }, refuses("token_count is -1"));
}

}  // namespace
}  // namespace halfweight
