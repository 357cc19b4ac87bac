#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "base/text.h"
#include "engine/checked_request.h"
#include "halfweight/engine.h"

namespace halfweight {

/// Throws `InvalidArgument` unless `valid`. `rule` completes "it must be ...".
template <typename Value, typename... Rule>
void require(bool valid, std::string_view name, const Value& value, const Rule&... rule) {
  if (!valid) throw InvalidArgument(text(name, " is ", value, "; it must be ", rule...));
}

void check_sparsity(double sparsity);

/// Refuses an id outside the vocabulary. `name` is what the message calls the tokens.
void check_tokens(std::span<const Token> tokens, std::string_view name, int vocab_size);

/// Refuses the options that no model could run with.
void check_options(const EngineOptions& options, int token_count);

/// Refuses a request that the engine cannot run. Returns its parameters in normal form: `top_k` is 0 if it keeps every
/// token, `kAllLogprobs` is replaced by the vocabulary's size, and the stop tokens are sorted.
SamplingParams checked_request(const Request& request, const EngineInfo& info);

/// Refuses all the requests of an `add` call if one of them is bad.
CheckedRequests checked_requests(std::span<const Request> requests, const EngineInfo& info);

/// Returns the mask in the form that `Step::masks` takes. Refuses a mask that allows no token.
std::vector<std::uint32_t> checked_mask(std::span<const std::uint32_t> mask, const EngineInfo& info);

}  // namespace halfweight
