// Reads a row in groups of four weights, the unit of the 2:4 pattern.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "format/three_layer.h"

namespace halfweight::format {

class Group {
 public:
  /// A group of zeros.
  Group() = default;

  /// The group that starts at `column`, with zeros past the row's end. -0.0 becomes 0.0.
  HALFWEIGHT_SHARED Group(const std::uint16_t* row, int column, int columns) {
    if (column + kGroupSize <= columns && reinterpret_cast<std::uintptr_t>(row) % sizeof bits_ == 0) {
      std::memcpy(&bits_, __builtin_assume_aligned(row + column, sizeof bits_), sizeof bits_);
    } else {
      for (int i = 0; i < kGroupSize && column + i < columns; ++i) bits_ |= std::uint64_t{row[column + i]} << (16 * i);
    }
    bits_ &= flags() * 0xFFFFU;
  }

  [[nodiscard]] HALFWEIGHT_SHARED std::uint16_t operator[](unsigned position) const {
    return static_cast<std::uint16_t>(bits_ >> (16 * position));
  }
  /// Bit i is set if weight i is not zero.
  [[nodiscard]] HALFWEIGHT_SHARED unsigned mask() const {
    constexpr std::uint64_t kGather = 0x1000'2000'4000'8000;  // Moves bit 16 i to bit 60 + i.
    return static_cast<unsigned>((flags() * kGather) >> 60U);
  }
  [[nodiscard]] HALFWEIGHT_SHARED int nonzeros() const { return static_cast<int>((flags() * kOnes) >> 48U); }
  /// The non-zeros past the second.
  [[nodiscard]] HALFWEIGHT_SHARED int surplus() const { return std::max(nonzeros() - 2, 0); }

 private:
  static constexpr std::uint64_t kOnes = 0x0001'0001'0001'0001;

  /// 1 in the place of each non-zero: adding the largest magnitude to any other than 0 carries into the sign.
  [[nodiscard]] HALFWEIGHT_SHARED std::uint64_t flags() const {
    constexpr std::uint64_t kMagnitudes = 0x7FFF * kOnes;
    return (((bits_ & kMagnitudes) + kMagnitudes) >> 15U) & kOnes;
  }

  std::uint64_t bits_ = 0;
};

}  // namespace halfweight::format
