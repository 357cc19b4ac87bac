// Drafts for speculative decoding: the guess that a text goes on as it did where its last tokens occurred before.
//
// The index is a hash chain of the places where each three tokens end, as in LZ77. It grows with the text, and a search
// tries a bounded number of places, so neither depends on the text's length.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "halfweight/request.h"

namespace halfweight {

/// Serves one text, which only grows.
class PromptLookup {
 public:
  /// Finds the longest repeat of the text's end, and of those the latest. Returns how many tokens it is worth guessing:
  /// as many as the repeat has, or 0 if that is too short to trust.
  int search(std::span<const Token> text);
  /// The guess for the token `ahead` places after the text of the last search, which succeeded.
  [[nodiscard]] Token guess(std::span<const Token> text, int ahead) const;
  /// Takes how many tokens of a draft were right. After drafts that fail, only longer repeats are trusted.
  void learn(int accepted);

 private:
  static constexpr int kShortestRepeat = 3;
  static constexpr int kLongestRepeat = 16;

  void index(std::span<const Token> text);
  [[nodiscard]] std::size_t bucket(std::span<const Token> text, int end) const;

  /// A place is the position after some tokens, and 0 is none. For each bucket the latest place, and for each place the
  /// one before it in its bucket.
  std::vector<int> latest_;
  std::vector<int> earlier_;
  /// From the repeat that was found to the text's end.
  int distance_ = 0;
  int trusted_ = kShortestRepeat;
};

}  // namespace halfweight
