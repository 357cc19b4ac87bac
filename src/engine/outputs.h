#pragma once

#include <iterator>
#include <utility>

#include "halfweight/request.h"

namespace halfweight {

/// Appends a request's new output to its earlier output.
inline void extend(Output& whole, Output news) {
  const auto append = [](auto& to, auto& from) {
    to.insert(to.end(), std::make_move_iterator(from.begin()), std::make_move_iterator(from.end()));
  };
  append(whole.tokens, news.tokens);
  append(whole.logprobs, news.logprobs);
  append(whole.prompt_logprobs, news.prompt_logprobs);
  if (news.cached_tokens > 0) whole.cached_tokens = news.cached_tokens;
  whole.finish_reason = news.finish_reason;
  whole.error = std::move(news.error);
}

}  // namespace halfweight
