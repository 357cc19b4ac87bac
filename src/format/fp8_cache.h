// The rounding of the FP8 KV cache, which is the same on every back end and needs no calibration.
//
// One KV head's key, or value, for one token is a vector. It is stored as an e4m3 level for each channel, and one byte
// for a scale, which is a power of two. Three things follow:
// - A vector's rounding depends on no other token, so a prefix hit gives what a miss gives.
// - Each channel keeps four significant bits, down to 2^-13 of the vector's largest. The outlier channels that keys
//   have thus take no precision from the others.
// - What is read back is exact in bfloat16 and in float16. The kernels that widen it add no rounding of their own.
//
// A token attends to its own key and value as they are stored, too.
#pragma once

#include <bit>
#include <cstdint>
#include <span>

#include "format/small_float.h"

namespace halfweight::format {

/// Larger magnitudes are stored as this one. With its scale, a GPU can still widen a level by one multiplication.
inline constexpr float kLargestCached = 30720;

/// The scale of one vector.
struct CacheScale {
  /// The scale is 2^(code - 127): this is the exponent field of a float32, and of a bfloat16.
  std::uint8_t code = 0;

  /// The scale that brings a vector's largest magnitude between 128 and 256, but no less than 2^-15, with which the
  /// smallest level is float16's smallest subnormal.
  HALFWEIGHT_SHARED static constexpr CacheScale of(float largest) {
    constexpr std::uint32_t kLevelExponent = 7;
    constexpr std::uint32_t kSmallestCode = 127 - 15;
    const std::uint32_t exponent = std::bit_cast<std::uint32_t>(saturate(largest)) >> 23U & 0xFFU;
    return {static_cast<std::uint8_t>(exponent > kSmallestCode + kLevelExponent ? exponent - kLevelExponent
                                                                                : kSmallestCode)};
  }

  [[nodiscard]] HALFWEIGHT_SHARED constexpr float value() const {
    return std::bit_cast<float>(std::uint32_t{code} << 23U);
  }
  /// A channel in units of the scale, before it is rounded to e4m3. It is finite even if the channel is not.
  [[nodiscard]] HALFWEIGHT_SHARED constexpr float unrounded_level(float channel) const {
    return saturate(channel) * std::bit_cast<float>((254U - code) << 23U);
  }
  [[nodiscard]] HALFWEIGHT_SHARED constexpr std::uint8_t encode(float channel) const {
    return static_cast<std::uint8_t>(e4m3().encode(unrounded_level(channel)));
  }
  [[nodiscard]] HALFWEIGHT_SHARED constexpr float decode(std::uint8_t level) const {
    return e4m3().decode(level) * value();
  }

 private:
  HALFWEIGHT_SHARED static constexpr float saturate(float value) {
    if (value < -kLargestCached) return -kLargestCached;
    return value < kLargestCached ? value : kLargestCached;  // A NaN, too.
  }
};

inline CacheScale cache_scale(std::span<const float> vector) {
  float largest = 0;
  for (const float channel : vector) {
    const float magnitude = channel < 0 ? -channel : channel;
    if (!(magnitude <= largest)) largest = magnitude < kLargestCached ? magnitude : kLargestCached;
  }
  return CacheScale::of(largest);
}

/// Replaces a vector by what the cache gives back for it.
inline void round_for_cache(std::span<float> vector) {
  const CacheScale scale = cache_scale(vector);
  for (float& channel : vector) channel = scale.decode(scale.encode(channel));
}

// Qwen2's keys have biases in the hundreds, beside which four bits would keep little of what tells tokens apart. But a
// softmax is unmoved if one vector is subtracted from all keys. So a key loses `key_offset` before it is rounded, and
// nothing adds it back.

/// A key norm hides the bias, and a soft cap or a sink would notice that the scores have moved.
HALFWEIGHT_SHARED constexpr bool offsets_keys(bool has_key_norm, bool has_soft_cap, bool has_sinks) {
  return !has_key_norm && !has_soft_cap && !has_sinks;
}

/// What is subtracted from a key's channel, after RoPE: its bias, if RoPE turns the channel so slowly that the bias
/// stays where it is for thousands of tokens. `frequency` is 0 for a channel that RoPE leaves alone. It must not vary
/// within a request.
HALFWEIGHT_SHARED constexpr float key_offset(float bias, float frequency, float rope_scale) {
  constexpr float kSlow = 1.0F / 4096;
  if (frequency == 0) return bias;
  return frequency <= kSlow ? bias * rope_scale : 0;
}

}  // namespace halfweight::format
