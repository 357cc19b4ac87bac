// A row's scale. For the 12-bit code, it is the power of two that moves the row into the code's range, its *window*.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "format/int8.h"
#include "format/tile.h"

namespace halfweight::format {

inline constexpr int kExponents = 256;

HALFWEIGHT_SHARED constexpr bool is_zero(std::uint16_t value) { return (value & 0x7FFFU) == 0; }
HALFWEIGHT_SHARED constexpr int exponent_of(std::uint16_t value) { return static_cast<int>((value >> 7U) & 0xFFU); }

struct RowSummary {
  /// The row is its 12-bit code times this: a power of two, or 0 for a row of zeros, whose code is arbitrary.
  float scale = 0;
  int nonzeros = 0;
  /// The non-zeros that the scale leaves outside the window.
  int outside = 0;
  /// The non-zeros past the second of each group of four; 0 in a 2:4 row.
  int surplus = 0;
  /// The bits of the largest magnitude.
  std::uint16_t largest = 0;
};

/// `histogram` counts the row's non-zeros by exponent field. Of the scales that leave every weight exact, as 1 always
/// does, this takes the one that moves the most weights into the window.
HALFWEIGHT_SHARED inline RowSummary summarize_row(const int* histogram, int surplus, std::uint16_t largest) {
  constexpr int kBias = 127;
  constexpr int kLargestShift = 126;          // The scale and its inverse are normal numbers.
  constexpr int kLargestRaised = kBias + 64;  // Raised weights stay far from overflowing an fp32 sum.
  int nonzeros = 0;
  int lowest = kExponents;
  int highest = 0;
  for (int exponent = 0; exponent < kExponents; ++exponent) {
    if (histogram[exponent] == 0) continue;
    nonzeros += histogram[exponent];
    lowest = std::min(lowest, exponent);
    highest = exponent;
  }
  if (nonzeros == 0) return {};

  const auto count = [&](int exponent) { return exponent > 0 && exponent < kExponents ? histogram[exponent] : 0; };
  const int first = std::clamp(1 - lowest, -kLargestShift, 0);  // Lowering into the subnormals would drop bits.
  const int last = std::clamp(kLargestRaised - highest, 0, +kLargestShift);
  int covered = 0;
  for (int i = 0; i < kWindowBinades; ++i) covered += count(kWindowExponent - first + i);
  int best = first;
  int best_covered = covered;
  for (int shift = first + 1; shift <= last; ++shift) {
    covered += count(kWindowExponent - shift) - count(kWindowExponent - shift + kWindowBinades);
    if (covered <= best_covered) continue;
    best = shift;
    best_covered = covered;
  }
  return {.scale = std::bit_cast<float>(static_cast<std::uint32_t>(kBias - best) << 23U),
          .nonzeros = nonzeros,
          .outside = nonzeros - best_covered,
          .surplus = surplus,
          .largest = largest};
}

HALFWEIGHT_SHARED inline float row_scale(ValueCode code, const RowSummary& row, DType dtype) {
  switch (code) {
    case ValueCode::kBits12:
      return row.scale;
    case ValueCode::kInt8:
      return int8_scale(row.largest, dtype);
    case ValueCode::kBits16:
    case ValueCode::kInt4:
    case ValueCode::kFp8:
    case ValueCode::kGroupedInt8:
    case ValueCode::kFp4:
      break;
  }
  return 1;
}

/// A bfloat16 times a power of two, where the result is exact.
HALFWEIGHT_SHARED inline std::uint16_t rescale(std::uint16_t value, float factor) {
  const float product = std::bit_cast<float>(std::uint32_t{value} << 16U) * factor;
  return static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(product) >> 16U);
}

}  // namespace halfweight::format
