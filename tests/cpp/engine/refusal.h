#pragma once

#include <gmock/gmock.h>

#include <string>

#include "halfweight/error.h"

namespace halfweight::test {

/// Matches a function that throws one line holding `words`.
template <typename Exception = InvalidArgument>
auto refuses(const std::string& words) {
  return testing::ThrowsMessage<Exception>(
      testing::AllOf(testing::HasSubstr(words), testing::Not(testing::HasSubstr("\n"))));
}

}  // namespace halfweight::test
