// The rules of sampling, shared by the host's sampler and the device's. The two search a row of logits in different
// ways, but both sum only integers, so they draw the same token from the same logits.
//
// The order is vLLM's: mask, min-tokens, bias, penalties, temperature, min-p, top-k, top-p. Each filter sees only the
// tokens that the earlier ones kept, and keeps every token that ties with the last one that it keeps.
#pragma once

#include <cmath>
#include <cstdint>

#include "sampling/exact_math.h"
#include "sampling/sample.h"

namespace halfweight::sampling {

/// What one request's history says about a token. The top bit is set if the prompt holds the token, the next if it has
/// a bias, and the third if it would end the output. The other bits count its appearances in the output.
using Tally = std::uint16_t;
inline constexpr Tally kInPrompt = 0x8000;
inline constexpr Tally kBiased = 0x4000;
inline constexpr Tally kEnding = 0x2000;
inline constexpr Tally kCountMask = 0x1FFF;

/// The tally after one more appearance in the output. The count saturates.
HALFWEIGHT_SHARED inline Tally counted(Tally tally) {
  return (tally & kCountMask) == kCountMask ? tally : static_cast<Tally>(tally + 1);
}

HALFWEIGHT_SHARED inline bool has_penalties(const SampleRequest& sample) {
  return sample.presence_penalty != 0 || sample.frequency_penalty != 0 || sample.repetition_penalty != 1;
}

HALFWEIGHT_SHARED inline bool uses_history(const SampleRequest& sample) {
  return sample.biased || sample.bars_endings || has_penalties(sample);
}

/// The logit of a token that may not be drawn.
inline constexpr float kBanned = -INFINITY;

HALFWEIGHT_SHARED inline bool allows(const std::uint32_t* mask, Token token) {
  const auto bit = static_cast<unsigned>(token);
  return ((mask[bit / kMaskWordBits] >> (bit % kMaskWordBits)) & 1U) != 0;
}

/// Applies the three penalties. The result is finite if `logit` is.
HALFWEIGHT_SHARED inline float penalized(float logit, Tally tally, const SampleRequest& sample) {
  if (tally == 0) return logit;
  logit = logit > 0 ? logit / sample.repetition_penalty : times(logit, sample.repetition_penalty);
  const int count = tally & kCountMask;
  if (count > 0) logit = logit - times(sample.frequency_penalty, static_cast<float>(count)) - sample.presence_penalty;
  constexpr float kLargest = 3e38F;
  return fminf(fmaxf(logit, -kLargest), kLargest);
}

/// Applies the bias and then the penalties. `bias` is read only if the tally says that there is one. A banned token
/// stays banned, and a token that would end the output is banned if the sample bars those.
HALFWEIGHT_SHARED inline float adjusted(float logit, Tally tally, const float* bias, const SampleRequest& sample) {
  if (logit == kBanned || (sample.bars_endings && (tally & kEnding) != 0)) return kBanned;
  return penalized((tally & kBiased) != 0 ? logit + *bias : logit, static_cast<Tally>(tally & ~(kBiased | kEnding)),
                   sample);
}

HALFWEIGHT_SHARED inline bool is_greedy(const SampleRequest& sample) {
  constexpr float kLowestTemperature = 1e-5F;
  return sample.temperature < kLowestTemperature || sample.top_k == 1;
}

/// A sort key that packs a value with its token. It is larger for the larger value and, in a tie, for the lower id.
using Standing = std::uint64_t;
inline constexpr std::uint32_t kSignBit = 0x80000000U;

HALFWEIGHT_SHARED inline Standing standing(float value, Token token) {
  const auto bits = cast_bits<std::uint32_t>(value + 0.0F);  // The sum turns -0 into 0.
  const std::uint32_t ordered = (bits & kSignBit) != 0 ? ~bits : bits | kSignBit;
  return (Standing{ordered} << 32U) | ~static_cast<std::uint32_t>(token);
}

HALFWEIGHT_SHARED inline Token token_of(Standing standing) {
  return static_cast<Token>(~static_cast<std::uint32_t>(standing));
}

HALFWEIGHT_SHARED inline float value_of(Standing standing) {
  const auto ordered = static_cast<std::uint32_t>(standing >> 32U);
  return cast_bits<float>((ordered & kSignBit) != 0 ? ordered ^ kSignBit : ~ordered);
}

/// Top-k and top-p can find their last token by a radix select on `Scale::depth`, a digit at a time from the top.
inline constexpr int kDigitBits = 10;
inline constexpr int kDigitValues = 1 << kDigitBits;
inline constexpr int kDepthBits = 3 * kDigitBits;
inline constexpr int kDeepest = (1 << kDepthBits) - 1;

/// Measures a row's masked and adjusted logits against the largest of them, the peak, and remembers the filters' cuts.
class Scale {
 public:
  HALFWEIGHT_SHARED Scale(const SampleRequest& sample, float peak)
      : peak_(peak),
        inverse_temperature_(1 / sample.temperature),
        lowest_(sample.min_p > 0 ? exact_log(sample.min_p) : -INFINITY) {}

  /// The logarithm of a token's probability over the likeliest token's.
  [[nodiscard]] HALFWEIGHT_SHARED float log_weight(float logit) const {
    return times(logit - peak_, inverse_temperature_);
  }

  /// The distance below the peak, as an integer in [0, kDeepest] that orders distances from 2^-63 to 2^65 exactly.
  [[nodiscard]] HALFWEIGHT_SHARED int depth(float logit) const {
    constexpr int kNearestBits = 64 << kMantissaBits;
    const int bits = cast_bits<int>(peak_ - logit);
    if (bits <= kNearestBits) return 0;
    return bits - kNearestBits < kDeepest ? bits - kNearestBits : kDeepest;
  }

  /// The probability in units of 2^-31 of the likeliest token's. Integers sum to the same in any order.
  [[nodiscard]] HALFWEIGHT_SHARED std::uint32_t mass(float logit) const {
    constexpr float kWeightless = -23;  // exp(-23) rounds to no unit.
    const float x = log_weight(logit);
    // NOLINTNEXTLINE(bugprone-incorrect-roundings): the value is positive, and lround is a call on the host.
    return x < kWeightless ? 0 : static_cast<std::uint32_t>(times(exact_exp(x), 0x1p31F) + 0.5F);
  }

  /// Whether a token passes min-p and the cuts made so far.
  [[nodiscard]] HALFWEIGHT_SHARED bool keeps(float logit) const {
    return depth(logit) <= last_depth_ && log_weight(logit) >= lowest_;
  }

  HALFWEIGHT_SHARED void cut_below(int depth) { last_depth_ = depth; }

 private:
  float peak_;
  float inverse_temperature_;
  float lowest_;
  int last_depth_ = kDeepest;
};

/// `TopK` and `TopP` are cuts. A cut goes through the tokens that are still kept, likeliest first, and keeps them until
/// the sum of their `weight` reaches its `quota`, which lies in [1, total].
struct TopK {
  int count = 0;

  HALFWEIGHT_SHARED static std::uint32_t weight(const Scale& /*scale*/, float /*logit*/) { return 1; }
  [[nodiscard]] HALFWEIGHT_SHARED std::uint64_t quota(std::uint64_t total) const {
    const auto wanted = static_cast<std::uint64_t>(count);
    return wanted < total ? wanted : total;
  }
};

struct TopP {
  float share = 1;

  HALFWEIGHT_SHARED static std::uint32_t weight(const Scale& scale, float logit) { return scale.mass(logit); }
  [[nodiscard]] HALFWEIGHT_SHARED std::uint64_t quota(std::uint64_t total) const {
    const auto wanted = static_cast<std::uint64_t>(ceil(static_cast<double>(share) * static_cast<double>(total)));
    return wanted > 0 ? wanted : 1;
  }
};

/// Term `index` of the SplitMix64 sequence that starts from `state` (Steele, Lea and Flood, 2014).
HALFWEIGHT_SHARED inline std::uint64_t split_mix(std::uint64_t state, int index) {
  std::uint64_t x = state + ((static_cast<std::uint64_t>(index) + 1) * 0x9E3779B97F4A7C15U);
  x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9U;
  x = (x ^ (x >> 27U)) * 0x94D049BB133111EBU;
  return x ^ (x >> 31U);
}

/// Returns Gumbel noise: -log(-log(1 - u)) for u = (bits + 0.5) / 2^32. An unlikely token needs a small u to win, and
/// floats are most precise there.
HALFWEIGHT_SHARED inline float gumbel(std::uint32_t bits) {
  const bool small = bits < (1U << 30U);
  const float tail = times(static_cast<float>(small ? bits : ~bits) + 0.5F, 0x1p-32F);
  return -exact_log(small ? log_ratio(tail / (2 - tail)) : -exact_log(tail));
}

/// A cheap upper bound on `gumbel`: the noise is below -log(u), and u is at least the power of two below it.
HALFWEIGHT_SHARED inline float gumbel_bound(std::uint32_t bits) {
  constexpr float kRoundingMargin = 0.01F;
  const int exponent = (cast_bits<int>(static_cast<float>(bits) + 0.5F) >> kMantissaBits) - 127;
  return times(static_cast<float>(32 - exponent), kLn2) + kRoundingMargin;
}

/// The Gumbel-max draw: of the kept tokens, the one with the largest log-weight plus noise wins. Tokens may enter in
/// any order, or enter separate races whose largest `leader` then wins.
class Race {
 public:
  /// `favourite` is the likeliest token. Starting with its score lets most others lose before their noise is computed.
  HALFWEIGHT_SHARED Race(const SampleRequest& sample, Token favourite)
      : noise_seed_(split_mix(split_mix(sample.seed, 0), sample.position)),
        score_(gumbel(random_bits(favourite))),
        token_(favourite) {}

  HALFWEIGHT_SHARED void enter(const Scale& scale, Token token, float logit) {
    if (!scale.keeps(logit)) return;
    const float log_weight = scale.log_weight(logit);
    const std::uint32_t bits = random_bits(token);
    if (log_weight + gumbel_bound(bits) < score_) return;
    const float score = log_weight + gumbel(bits);
    if (standing(score, token) < leader()) return;
    score_ = score;
    token_ = token;
  }

  [[nodiscard]] HALFWEIGHT_SHARED Standing leader() const { return standing(score_, token_); }

 private:
  [[nodiscard]] HALFWEIGHT_SHARED std::uint32_t random_bits(Token token) const {
    return static_cast<std::uint32_t>(split_mix(noise_seed_, token) >> 32U);
  }

  std::uint64_t noise_seed_;
  float score_;
  Token token_;
};

}  // namespace halfweight::sampling
