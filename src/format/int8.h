// The quantizer of `Values::kInt8`. Host and device get the same levels from it, bit for bit.
#pragma once

#include <cstdint>

#include "base/portable.h"
#include "format/small_float.h"
#include "halfweight/options.h"

namespace halfweight::format {

inline constexpr int kLargestLevel = 127;
/// A weight is its level, times this, times its row's scale. The GPU's decoder turns a byte into its level times this
/// with one FMA, whose constants would overflow for a larger unit.
inline constexpr float kLevelUnit = 0x1p-6F;
/// Added to a level, it gives an unsigned byte.
inline constexpr int kLevelBias = 128;

/// The bits without the sign, which order finite values of either type by size.
HALFWEIGHT_SHARED constexpr std::uint16_t magnitude_of(std::uint16_t value) { return value & 0x7FFFU; }

/// The scale that gives a row's `largest` magnitude the largest level; 0 for a row of zeros.
HALFWEIGHT_SHARED inline float int8_scale(std::uint16_t largest, DType dtype) {
  return float_format(dtype).decode(largest) / (kLargestLevel * kLevelUnit);
}

/// The nearest level. The product with a power of two is exact, so it does not matter whether it is fused with the sum.
HALFWEIGHT_SHARED inline std::int8_t quantize(std::uint16_t value, DType dtype, float scale) {
  const float share = float_format(dtype).decode(value) / (scale == 0 ? 1 : scale);
  return static_cast<std::int8_t>(static_cast<int>((share * (1 / kLevelUnit)) + (kLevelBias + 0.5F)) - kLevelBias);
}

inline float dequantize(std::int8_t level, float scale) { return static_cast<float>(level) * kLevelUnit * scale; }

}  // namespace halfweight::format
