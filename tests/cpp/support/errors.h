#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <random>
#include <string>

#include "halfweight/error.h"

namespace halfweight::test {

/// The message of the `Error` that `action` throws, or nothing if it throws none. The message must be one line.
template <typename Action>
std::string error_of(Action action) {
  try {
    action();
  } catch (const Error& error) {
    std::string message = error.what();
    EXPECT_TRUE(std::ranges::none_of(message, [](unsigned char letter) { return letter < ' '; })) << message;
    return message;
  }
  return "";
}

/// `bytes` with one to three small changes among the first `reach`, of the kinds that tend to stay valid JSON.
inline std::string mutated(std::string bytes, std::size_t reach, std::mt19937& random) {
  constexpr std::string_view kLetters = "0123456789-.e,:\"[]{} ";
  for (auto changes = 1 + (random() % 3); changes > 0; --changes) {
    const std::size_t at = random() % std::min(reach, bytes.size());
    const std::size_t digit = std::min(bytes.find_first_of("0123456789", at), bytes.size() - 1);
    switch (random() % 6) {
      case 0:
        bytes[at] = static_cast<char>(random());
        break;
      case 1:
        bytes[at] = kLetters[random() % kLetters.size()];
        break;
      case 2:
        bytes.erase(at, 1);
        break;
      case 3:
        bytes.insert(digit, std::to_string(random() >> (random() % 32)));
        break;
      default:
        bytes[digit] = kLetters[random() % 11];
    }
  }
  return bytes;
}

}  // namespace halfweight::test
