#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace halfweight {

using Token = std::int32_t;
using RequestId = std::int64_t;

/// As a value of `logprobs` or `prompt_logprobs`, this asks for the whole vocabulary.
inline constexpr int kAllLogprobs = -1;

inline constexpr int kMaxCacheSaltBytes = 1024;

/// Names and meanings follow vLLM.
struct SamplingParams {
  /// If unset, the output may go on until the context is full.
  std::optional<int> max_tokens = 16;
  /// 0 is greedy.
  float temperature = 1;
  /// 0 or -1 keeps every token.
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float repetition_penalty = 1;
  /// If unset, the request gets a random seed.
  std::optional<std::uint64_t> seed;
  std::vector<Token> stop_token_ids;
  bool ignore_eos = false;
  /// If set, each output token comes with its log-probability and with this many of the likeliest alternatives.
  std::optional<int> logprobs;
  /// Works as `logprobs` does, for each prompt token after the first.
  std::optional<int> prompt_logprobs;
  /// Added to these tokens' logits before the penalties. From -100 to 100.
  std::vector<std::pair<Token, float>> logit_bias;
  /// If true, the request waits before each token for a mask of the tokens that it may draw; see `Engine::allow`.
  bool constrained = false;
  /// Until the output has this many tokens, no end-of-text token and none of `stop_token_ids` is drawn, unless a mask
  /// allows nothing else.
  int min_tokens = 0;
};

/// A prompt and its completions. Each completion runs as a request with an id of its own. Completion i uses the seed
/// plus i, and only the first reports the prompt's log-probabilities.
struct Request {
  std::vector<Token> prompt;
  SamplingParams params;
  int n = 1;
  /// Only requests with equal salts share pages of the prefix cache, so one client cannot learn from a cache hit what
  /// another has sent. At most `kMaxCacheSaltBytes`.
  std::string cache_salt;
};

/// A log-probability under the model, before penalties and temperature. The likeliest token has rank 1.
struct Logprob {
  Token token = 0;
  float logprob = 0;
  int rank = 0;
};

struct PositionLogprobs {
  Logprob chosen;
  /// The alternatives, likeliest first.
  std::vector<Logprob> top;
};

enum class FinishReason : std::uint8_t { kNone, kStop, kLength, kError };

/// What a request produced. `Engine::step` gives what is new since the last step, and `Engine::generate` gives all.
struct Output {
  RequestId request = 0;
  std::vector<Token> tokens;
  std::vector<PositionLogprobs> logprobs;
  /// Entry i belongs to prompt token i + 1.
  std::vector<PositionLogprobs> prompt_logprobs;
  /// The prompt tokens that were found in the prefix cache.
  int cached_tokens = 0;
  FinishReason finish_reason = FinishReason::kNone;
  /// The cause of a `FinishReason::kError`.
  std::string error;
};

}  // namespace halfweight
