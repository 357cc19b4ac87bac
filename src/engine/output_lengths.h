// Learns how long outputs are from the requests of a busy engine, to guess how long a running one will go on.
//
// It estimates the hazard of stopping, which is the number of stops for each token that was generated, in bins of the
// output's length so far. So outputs that are still running, or were cut off by `max_tokens`, count as far as they got.
#pragma once

#include <array>
#include <cstdint>

namespace halfweight {

class OutputLengths {
 public:
  OutputLengths() { update(); }

  /// Notes that an output of this length has got more tokens, or that it has stopped short of its limit.
  void note_tokens(int length, int count) { bins_[bin_of(length)].tokens += count; }
  void note_stop(int length) { bins_[bin_of(length)].stops += 1; }
  /// Makes `guess` follow what has been noted.
  void update();

  /// How many more tokens an output of this length gets, from 1 to `most`. Consecutive values of `draw` give guesses
  /// that are spread like the real lengths, so that a sum over many outputs is about right although each guess is not.
  [[nodiscard]] int guess(int length, int most, std::int64_t draw) const;

 private:
  /// Each doubling of the length has this many bins. The last bin holds all lengths from a million tokens on.
  static constexpr int kBinsInOctave = 4;
  static constexpr int kBins = 15 * kBinsInOctave;

  struct Bin {
    double tokens = 0;
    double stops = 0;
    double hazard = 0;
  };

  static int bin_of(int length);
  static int first_length(int bin);

  std::array<Bin, kBins> bins_{};
};

}  // namespace halfweight
