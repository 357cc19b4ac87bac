// Drafts for speculative decoding. The guess is that a text goes on as it did the last time that its end occurred.
//
// The index is a hash chain of the places where each three tokens end, as in LZ77. It is extended as the text grows,
// and a search tries a bounded number of places, so a step's cost does not depend on the text's length.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "halfweight/request.h"

namespace halfweight {

/// An index of one text, which may only grow.
class PromptLookup {
 public:
  /// Finds the longest repeat of the text's end, and of those the latest. Returns how many tokens it is worth guessing:
  /// as many as the repeat has, or 0 if that is too short to trust.
  int search(std::span<const Token> text);
  /// Returns the guess for the token `ahead` places past the end of the text. The last `search` must have succeeded.
  [[nodiscard]] Token guess(std::span<const Token> text, int ahead) const;
  /// Notes how many tokens of the last draft were right. After drafts that fail, only longer repeats are trusted.
  void learn(int accepted);

 private:
  static constexpr int kShortestRepeat = 3;
  static constexpr int kLongestRepeat = 16;

  void index(std::span<const Token> text);
  [[nodiscard]] std::size_t bucket(std::span<const Token> text, int end) const;

  /// A place is the position after a token, and 0 stands for none. `latest_` has each bucket's latest place, and
  /// `earlier_` has, for each place, the one before it in its bucket.
  std::vector<int> latest_;
  std::vector<int> earlier_;
  /// The distance from the end of the repeat that was found to the end of the text.
  int distance_ = 0;
  int trusted_ = kShortestRepeat;
};

}  // namespace halfweight
