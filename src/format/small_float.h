// Conversions between float32 and narrower floating-point formats, which give the same bits on host and device.
#pragma once

#include <bit>
#include <cstdint>

#include "base/portable.h"
#include "halfweight/options.h"

namespace halfweight::format {

/// A format with subnormals. Its conversions take only finite values within its range.
struct SmallFloat {
  unsigned exponent_bits = 0;
  unsigned mantissa_bits = 0;

  /// Rounds to nearest, ties to even. A result of zero has no sign.
  [[nodiscard]] HALFWEIGHT_SHARED constexpr std::uint32_t encode(float value) const {
    const std::uint32_t magnitude = std::bit_cast<std::uint32_t>(value) & 0x7FFFFFFFU;
    const std::uint32_t rebased = magnitude - rebias();
    // Adding `subnormal_base` lets the floating-point unit do the rounding.
    const std::uint32_t bits =
        magnitude < rebias() + (1U << 23U)
            ? std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + std::bit_cast<float>(subnormal_base())) -
                  subnormal_base()
            : (rebased + (1U << (dropped() - 1)) - 1 + ((rebased >> dropped()) & 1U)) >> dropped();
    return value < 0 && bits != 0 ? bits | sign() : bits;
  }

  [[nodiscard]] HALFWEIGHT_SHARED constexpr float decode(std::uint32_t bits) const {
    const std::uint32_t magnitude = bits & (sign() - 1);
    const float value = magnitude < (1U << mantissa_bits) ? std::bit_cast<float>(subnormal_base() + magnitude) -
                                                                std::bit_cast<float>(subnormal_base())
                                                          : std::bit_cast<float>((magnitude << dropped()) + rebias());
    return (bits & sign()) != 0 ? -value : value;
  }

  [[nodiscard]] HALFWEIGHT_SHARED constexpr float round(float value) const { return decode(encode(value)); }

  [[nodiscard]] HALFWEIGHT_SHARED constexpr std::uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }
  [[nodiscard]] HALFWEIGHT_SHARED constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }

 private:
  /// How many more mantissa bits a float32 has.
  [[nodiscard]] HALFWEIGHT_SHARED constexpr unsigned dropped() const { return 23 - mantissa_bits; }
  /// The difference of the two exponent biases, in the place of a float32's exponent.
  [[nodiscard]] HALFWEIGHT_SHARED constexpr std::uint32_t rebias() const { return (127U - bias()) << 23U; }
  /// The bits of the float32 whose last place is worth this format's smallest subnormal.
  [[nodiscard]] HALFWEIGHT_SHARED constexpr std::uint32_t subnormal_base() const {
    return rebias() + ((dropped() + 1) << 23U);
  }
};

HALFWEIGHT_SHARED constexpr SmallFloat e2m1() { return {.exponent_bits = 2, .mantissa_bits = 1}; }
HALFWEIGHT_SHARED constexpr SmallFloat e4m3() { return {.exponent_bits = 4, .mantissa_bits = 3}; }
HALFWEIGHT_SHARED constexpr SmallFloat float_format(DType dtype) {
  return dtype == DType::kBFloat16 ? SmallFloat{8, 7} : SmallFloat{5, 10};
}

}  // namespace halfweight::format
