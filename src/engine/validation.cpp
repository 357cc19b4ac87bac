#include "engine/validation.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <random>
#include <utility>

#include "base/storage.h"
#include "sampling/rules.h"
#include "sampling/sample.h"

namespace halfweight {
namespace {

constexpr int kMostSequences = 4096;
/// GPU kernels put a step's tokens on a grid axis that ends at 65535.
constexpr int kMostBatchedTokens = 32768;
constexpr std::int64_t kMostCacheTokens = std::int64_t{1} << 30U;
/// The range of the presence and frequency penalties, as in OpenAI's API.
constexpr float kLargestPenalty = 2;
constexpr float kLargestBias = 100;
constexpr int kMostCompletions = 16384;
/// A draft and the token before it make eight rows, for which the GPU's GEMM takes as long as for one.
constexpr int kMostDraftTokens = 7;

void check_prompt(std::span<const Token> prompt, const EngineInfo& info) {
  if (prompt.empty()) throw InvalidArgument("the prompt is empty; give at least one token");
  if (std::ssize(prompt) >= info.max_model_len) {
    throw InvalidArgument(text("the prompt has ", prompt.size(), " tokens, but the context holds ", info.max_model_len,
                               ", output included; shorten the prompt, or raise --max-model-len if the model allows"));
  }
  check_tokens(prompt, "the prompt", info.vocab_size);
}

void check_penalty(float penalty, std::string_view name) {
  require(std::abs(penalty) <= kLargestPenalty, name, penalty, "from ", -kLargestPenalty, " to ", kLargestPenalty);
}

void check_min_tokens(const SamplingParams& params, const EngineInfo& info) {
  require(params.min_tokens >= 0, "min_tokens", params.min_tokens, "at least 0");
  if (params.min_tokens == 0) return;
  if (params.max_tokens) {
    require(params.min_tokens <= *params.max_tokens, "min_tokens", params.min_tokens, "at most max_tokens, ",
            *params.max_tokens);
  }
  const std::vector<Token> endings = endings_of(params, info.eos_token_ids);
  if (std::ranges::lower_bound(endings, info.token_count) - endings.begin() == info.token_count) {
    throw InvalidArgument(text("min_tokens is ", params.min_tokens, ", but every token is a stop token; give fewer"));
  }
}

std::optional<int> checked_logprobs(std::optional<int> count, std::string_view name, int vocab_size) {
  if (!count) return count;
  require(*count >= kAllLogprobs && *count <= vocab_size, name, *count, "from 0 to ", vocab_size, ", or -1 for all");
  return *count == kAllLogprobs ? vocab_size : *count;
}

}  // namespace

void check_sparsity(double sparsity) {
  if (!(sparsity >= 0 && sparsity <= 1)) {
    throw InvalidArgument(text("a sparsity of ", sparsity, " is out of range; give a share from 0 to 1, such as 0.5"));
  }
}

void check_tokens(std::span<const Token> tokens, std::string_view name, int vocab_size) {
  for (const Token token : tokens) {
    if (token < 0 || token >= vocab_size) {
      throw InvalidArgument(text(name, " holds the token id ", token, "; this model's ids run from 0 to ",
                                 vocab_size - 1, ", so check that the tokenizer is the model's"));
    }
  }
}

void check_options(const EngineOptions& options, int token_count) {
  storage_of(options);  // Refuses values that the format lacks.
  require(options.max_model_len == 0 || options.max_model_len >= 2, "max_model_len", options.max_model_len,
          "at least 2, or 0 for the model's limit");
  require(options.kv_cache_tokens >= 0 && options.kv_cache_tokens <= kMostCacheTokens, "kv_cache_tokens",
          options.kv_cache_tokens, "from 1 to ", kMostCacheTokens, ", or 0 to suit the device");
  require(options.gpu_memory_utilization > 0 && options.gpu_memory_utilization <= 1, "gpu_memory_utilization",
          options.gpu_memory_utilization, "above 0 and at most 1");
  require(options.max_num_seqs >= 0 && options.max_num_seqs <= kMostSequences, "max_num_seqs", options.max_num_seqs,
          "from 1 to ", kMostSequences, ", or 0 to suit the device");
  require(options.max_num_batched_tokens >= 0 && options.max_num_batched_tokens <= kMostBatchedTokens,
          "max_num_batched_tokens", options.max_num_batched_tokens, "from 1 to ", kMostBatchedTokens,
          ", or 0 to suit the device");
  require(options.max_mixed_tokens >= 0, "max_mixed_tokens", options.max_mixed_tokens,
          "positive, or 0 for the default");
  require(options.num_speculative_tokens >= 0 && options.num_speculative_tokens <= kMostDraftTokens,
          "num_speculative_tokens", options.num_speculative_tokens, "from 1 to ", kMostDraftTokens, ", or 0 for none");
  require(token_count >= 0, "token_count", token_count, "positive, or 0 for the whole vocabulary");
}

SamplingParams checked_request(const Request& request, const EngineInfo& info) {
  require(request.n >= 1 && request.n <= kMostCompletions, "n", request.n, "from 1 to ", kMostCompletions);
  check_prompt(request.prompt, info);
  require(request.cache_salt.size() <= kMaxCacheSaltBytes, "the length of cache_salt", request.cache_salt.size(),
          "at most ", kMaxCacheSaltBytes, " bytes");
  SamplingParams params = request.params;
  check_tokens(params.stop_token_ids, "stop_token_ids", info.vocab_size);
  for (const auto& [token, bias] : params.logit_bias) {
    check_tokens(std::span(&token, 1), "logit_bias", info.vocab_size);
    require(std::abs(bias) <= kLargestBias, "a value of logit_bias", bias, "from ", -kLargestBias, " to ",
            kLargestBias);
  }
  if (params.max_tokens) require(*params.max_tokens >= 1, "max_tokens", *params.max_tokens, "at least 1");
  check_min_tokens(params, info);
  require(params.temperature >= 0 && std::isfinite(params.temperature), "temperature", params.temperature,
          "finite and at least 0");
  require(params.top_k >= -1, "top_k", params.top_k, "at least 1, or 0 or -1 to keep every token");
  require(params.top_p > 0 && params.top_p <= 1, "top_p", params.top_p, "above 0 and at most 1");
  require(params.min_p >= 0 && params.min_p <= 1, "min_p", params.min_p, "from 0 to 1");
  check_penalty(params.presence_penalty, "presence_penalty");
  check_penalty(params.frequency_penalty, "frequency_penalty");
  require(params.repetition_penalty > 0 && std::isfinite(params.repetition_penalty), "repetition_penalty",
          params.repetition_penalty, "finite and above 0");

  std::ranges::sort(params.stop_token_ids);
  if (params.top_k < 0 || params.top_k >= info.vocab_size) params.top_k = 0;
  params.logprobs = checked_logprobs(params.logprobs, "logprobs", info.vocab_size);
  params.prompt_logprobs = checked_logprobs(params.prompt_logprobs, "prompt_logprobs", info.vocab_size);
  return params;
}

CheckedRequests checked_requests(std::span<const Request> requests, const EngineInfo& info) {
  thread_local std::random_device entropy;
  // A draw of entropy can take longer than all else here, so one serves the whole call.
  const auto base_seed = std::uniform_int_distribution<std::uint64_t>()(entropy);
  CheckedRequests checked;
  checked.reserve(requests.size());
  for (const Request& request : requests) {
    SamplingParams params = checked_request(request, info);
    if (!params.seed) params.seed = sampling::split_mix(base_seed, static_cast<int>(checked.size()));
    checked.push_back(std::make_shared<const CheckedRequest>(request, std::move(params), info.eos_token_ids));
  }
  return checked;
}

std::vector<std::uint32_t> checked_mask(std::span<const std::uint32_t> mask, const EngineInfo& info) {
  std::vector<std::uint32_t> words(mask.begin(), mask.end());
  words.resize(mask_words(info.token_count));
  words.back() &= ~0U >> ((words.size() * kMaskWordBits) - info.token_count);
  if (std::ranges::all_of(words, [](std::uint32_t word) { return word == 0; })) {
    throw InvalidArgument(text("the mask allows none of the ", info.token_count, " tokens; allow one, or abort"));
  }
  return words;
}

}  // namespace halfweight
