// A scheduler on the mock back end, and what each request must produce on it.
#pragma once

#include <climits>
#include <map>
#include <tuple>

#include "engine/mock_backend.h"
#include "engine/scheduler.h"
#include "engine/validation.h"

namespace halfweight::test {

inline constexpr Token kEos = 0;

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

/// What a constrained request may draw after this many tokens of output.
inline std::uint32_t mask_after(std::size_t tokens) {
  return (static_cast<std::uint32_t>(sampling::split_mix(0, static_cast<int>(tokens))) % (1U << 20U)) | 2U;
}

/// All that a request may draw after this many tokens of output, as a mask.
inline std::uint32_t allowed_tokens(const SamplingParams& params, std::size_t tokens) {
  const std::uint32_t mask = params.constrained ? mask_after(tokens) : ~0U;
  std::uint32_t endings = 1U << unsigned{kEos};
  for (const Token token : params.stop_token_ids) endings |= 1U << static_cast<unsigned>(token);
  return std::cmp_less(tokens, params.min_tokens) && (mask & ~endings) != 0 ? mask & ~endings : mask;
}

/// The reference: runs one request, a token at a time, with no cache.
inline Transcript run_alone(std::vector<Token> tokens, const SamplingParams& params, int context) {
  sampling::Sampler sampler(kMockVocab, kPoison, 1);
  sampler.set_history({.prompt = tokens, .logit_bias = params.logit_bias});
  Output output;
  const auto ask = [&](std::size_t length, const SampleRequest& query) {
    const std::vector<float> logits = mock_logits(std::span(tokens).first(length));
    const std::uint32_t mask = allowed_tokens(params, output.tokens.size());
    const SampleResult answer = sampler.sample(logits.data(), 0, std::span(&query, 1), &mask).front();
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
                                                       .repetition_penalty = params.repetition_penalty,
                                                       .biased = !params.logit_bias.empty(),
                                                       .mask = 0});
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

inline SamplingParams exactly(int tokens) { return {.max_tokens = tokens, .seed = 1, .ignore_eos = true}; }

inline SchedulerOptions completed(SchedulerOptions options, const BackendOptions& bounds, int pages) {
  options.backend = bounds;
  options.pages = pages;
  options.overflow_message = "overflow";
  return options;
}

struct Rig {
  Rig(const BackendOptions& bounds, int pages, int depth, const SchedulerOptions& options = {})
      : backend(bounds, depth, options.cache), scheduler(backend, completed(options, bounds, pages)) {
    backend.allocate_cache(pages);
  }

  RequestId add(const std::vector<Token>& prompt, const SamplingParams& params) {
    return add_group({{.prompt = prompt, .params = params}});
  }

  RequestId add_group(const std::vector<Request>& requests) {
    const CheckedRequests checked = checked_requests(
        requests,
        {.vocab_size = kMockVocab, .token_count = kPoison, .max_model_len = INT_MAX, .eos_token_ids = {kEos}});
    scheduler.add(next_id, checked);
    return std::exchange(next_id, next_id + count_completions(checked));
  }

  /// Masks arrive late, with every third step.
  void step() {
    if (++steps_taken % 3 == 0) {
      for (RequestId id = 0; id < next_id; ++id) scheduler.allow(id, {mask_after(transcripts[id].tokens.size())});
    }
    for (const Output& output : scheduler.step()) transcripts[output.request].append(output);
  }

  /// Runs a prompt to its first token.
  std::int64_t cached_tokens(const std::vector<Token>& prompt, const std::string& salt = "") {
    const std::int64_t before = scheduler.metrics().cached_prompt_tokens;
    add_group({{.prompt = prompt, .params = exactly(1), .cache_salt = salt}});
    drain();
    return scheduler.metrics().cached_prompt_tokens - before;
  }

  [[nodiscard]] std::size_t computed() const {
    std::size_t count = 0;
    for (const auto& tokens : backend.steps()) count += tokens.size();
    return count;
  }

  /// Steps until the request has a token, and returns how many steps that took.
  int steps_to_first_token(RequestId request) {
    int steps = 0;
    for (; transcripts[request].tokens.empty() && scheduler.busy(); ++steps) step();
    return steps;
  }

  void drain() {
    for (int steps = 0; scheduler.busy(); ++steps) {
      ASSERT_LT(steps, 100'000) << "no progress";
      step();
    }
  }

  MockBackend backend;
  Scheduler scheduler;
  std::map<RequestId, Transcript> transcripts;
  RequestId next_id = 0;
  int steps_taken = 0;
};

}  // namespace halfweight::test
