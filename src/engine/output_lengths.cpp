#include "engine/output_lengths.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

namespace halfweight {
namespace {

/// Lengths are shifted by this much before they are binned, so that the first bins are not too narrow.
constexpr int kShift = 32;
/// Until outputs have been seen, about a fifth of them are taken to stop each time that their length plus
/// `kPriorLength` doubles. That is cautious, since a wait costs less than a preemption. It weighs as `kPriorOutputs`.
constexpr double kPriorStops = 0.3;
constexpr double kPriorLength = 256;
constexpr double kPriorOutputs = 2;
/// A bin forgets half of what it has seen when this many outputs have gone through it, so it follows a changing load.
constexpr double kRememberedOutputs = 1024;

}  // namespace

int OutputLengths::bin_of(int length) {
  const unsigned shifted = static_cast<unsigned>(length) + kShift;
  const int octave = static_cast<int>(std::bit_width(shifted / kShift)) - 1;
  const auto part = static_cast<int>(shifted >> static_cast<unsigned>(octave)) / (kShift / kBinsInOctave);
  return std::min(((octave - 1) * kBinsInOctave) + part, kBins - 1);
}

int OutputLengths::first_length(int bin) {
  const unsigned start = (kBinsInOctave + (bin % kBinsInOctave)) * (kShift / kBinsInOctave);
  return static_cast<int>(start << static_cast<unsigned>(bin / kBinsInOctave)) - kShift;
}

void OutputLengths::update() {
  for (int index = 0; index < kBins; ++index) {
    Bin& bin = bins_[index];
    const double width = first_length(index + 1) - first_length(index);
    if (const double outputs = bin.tokens / width; outputs > kRememberedOutputs) {
      const double kept = kRememberedOutputs / 2 / outputs;
      bin.tokens *= kept;
      bin.stops *= kept;
    }
    const double prior_tokens = kPriorOutputs * width;
    const double prior_hazard = kPriorStops / (first_length(index) + kPriorLength);
    bin.hazard = (bin.stops + (prior_hazard * prior_tokens)) / (bin.tokens + prior_tokens);
  }
}

int OutputLengths::guess(int length, int most, std::int64_t draw) const {
  // Multiples of the golden ratio fill the unit interval evenly. The output stops once its hazards add up to `left`.
  double whole = 0;
  double left = -std::log1p(-std::modf(static_cast<double>(draw + 1) * std::numbers::phi, &whole));
  double tokens = 0;
  for (int bin = bin_of(length); bin < kBins && tokens < most; ++bin) {
    const double width = std::max(0.0, first_length(bin + 1) - length - tokens);
    const double hazard = bins_[bin].hazard;
    if (left < hazard * width) return static_cast<int>(std::min<double>(tokens + (left / hazard) + 1, most));
    left -= hazard * width;
    tokens += width;
  }
  return most;
}

}  // namespace halfweight
