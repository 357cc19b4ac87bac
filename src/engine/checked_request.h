#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "engine/page_cache.h"
#include "halfweight/request.h"

namespace halfweight {

/// Returns the tokens that end an output, sorted and without repeats: the end-of-text tokens and the stop tokens.
std::vector<Token> endings_of(const SamplingParams& params, std::span<const Token> eos_token_ids);

/// A valid request in the form that the scheduler takes. All its completions share it.
struct CheckedRequest {
  /// `checked` comes from `checked_request`, has a seed, and replaces the request's own parameters.
  CheckedRequest(const Request& request, SamplingParams checked, std::span<const Token> eos_token_ids);

  std::vector<Token> prompt;
  SamplingParams params;
  int completions;
  std::vector<Token> endings;
  /// The prefix that the prompt starts from in the prefix cache. It holds only the salt.
  Prefix empty_prefix;
  /// For each whole page of the prompt, a hash of the salt and of all tokens up to the page's end. They only hint at
  /// which requests begin alike; the prefix cache compares the tokens themselves.
  std::vector<std::uint64_t> page_hashes;
};

/// The requests of one `add` call.
using CheckedRequests = std::vector<std::shared_ptr<const CheckedRequest>>;

std::int64_t count_completions(const CheckedRequests& requests);

}  // namespace halfweight
