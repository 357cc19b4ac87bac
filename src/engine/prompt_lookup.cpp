#include "engine/prompt_lookup.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "sampling/rules.h"

namespace halfweight {
namespace {

constexpr int kPlacesTried = 32;
constexpr std::size_t kFewestBuckets = 256;

}  // namespace

int PromptLookup::search(std::span<const Token> text) {
  const auto size = static_cast<int>(text.size());
  if (size <= kShortestRepeat) return 0;
  index(text);
  int longest = 0;
  int place = earlier_[size];
  for (int tried = 0; place > 0 && tried < kPlacesTried && longest < kLongestRepeat; ++tried, place = earlier_[place]) {
    const int most = std::min(place, kLongestRepeat);
    int length = 0;
    while (length < most && text[place - 1 - length] == text[size - 1 - length]) ++length;
    if (length <= longest) continue;
    longest = length;
    distance_ = size - place;
  }
  return longest >= trusted_ ? longest : 0;
}

Token PromptLookup::guess(std::span<const Token> text, int ahead) const {
  return text.last(distance_)[ahead % distance_];
}

void PromptLookup::learn(int accepted) {
  trusted_ = std::clamp(accepted == 0 ? trusted_ + 1 : trusted_ - accepted, kShortestRepeat, kLongestRepeat);
}

void PromptLookup::index(std::span<const Token> text) {
  if (latest_.size() < text.size()) {
    latest_.assign(std::max(std::bit_ceil(2 * text.size()), kFewestBuckets), 0);
    earlier_.assign(kShortestRepeat, 0);
  }
  for (auto place = static_cast<int>(earlier_.size()); place <= std::ssize(text); ++place) {
    earlier_.push_back(std::exchange(latest_[bucket(text, place)], place));
  }
}

std::size_t PromptLookup::bucket(std::span<const Token> text, int end) const {
  std::uint64_t hash = 0;
  for (const Token token : text.first(end).last(kShortestRepeat)) hash = sampling::split_mix(hash, token);
  return hash & (latest_.size() - 1);
}

}  // namespace halfweight
