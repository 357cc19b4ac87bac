#pragma once

#include <bit>
#include <cstdint>

#include "halfweight/options.h"

namespace halfweight {

/// The bits of a bfloat16 or a float16; a `DType` other than `kAuto` says which.
using Half = std::uint16_t;

#ifdef __aarch64__
using Float16 = __fp16;  // GCC 12 has no _Float16 in C++ there.
#else
using Float16 = _Float16;
#endif

inline float to_float(Half value, DType dtype) {
  if (dtype == DType::kBFloat16) return std::bit_cast<float>(std::uint32_t{value} << 16U);
  return static_cast<float>(std::bit_cast<Float16>(value));
}

/// Rounds to nearest, ties to even.
inline Half to_half(float value, DType dtype) {
  if (dtype != DType::kBFloat16) return std::bit_cast<Half>(static_cast<Float16>(value));
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return 0x7FC0;  // Rounding could carry a NaN into the sign.
  return static_cast<Half>((bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U);
}

}  // namespace halfweight
