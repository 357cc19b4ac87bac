// exp and log that give the same bits on the host and on a device, as the two math libraries do not. They use only
// correctly rounded operations and no fused multiply-add, so host and HIP code that calls them must be compiled with
// -ffp-contract=off.
#pragma once

#include <cstdint>
#include <cstring>

#include "base/portable.h"

namespace halfweight::sampling {

inline constexpr float kLn2 = 0.693147180F;    // NOLINT(modernize-use-std-numbers): as device code can read it.
inline constexpr float kLog2E = 1.442695041F;  // NOLINT(modernize-use-std-numbers)
inline constexpr int kMantissaBits = 23;

template <typename To, typename From>
HALFWEIGHT_SHARED inline To cast_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

/// Multiplies, and keeps the compiler from fusing that with a later addition.
HALFWEIGHT_SHARED inline float times(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

/// c0 + x * (c1 + x * (...)).
template <typename... Rest>
HALFWEIGHT_SHARED inline float horner([[maybe_unused]] float x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return c0;
  } else {
    return c0 + times(x, horner(x, rest...));
  }
}

/// log((1 + s) / (1 - s)) for |s| <= 0.18, by its series.
HALFWEIGHT_SHARED inline float log_ratio(float s) {
  return times(s, horner(times(s, s), 2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9));
}

/// Returns log(x) for a positive, normal x.
HALFWEIGHT_SHARED inline float exact_log(float x) {
  constexpr int kSqrtHalfBits = 0x3F3504F3;
  const int bits = cast_bits<int>(x);
  const int exponent = (bits - kSqrtHalfBits) >> kMantissaBits;
  const auto rest = cast_bits<float>(bits - (exponent * (1 << kMantissaBits)));  // In [sqrt(1/2), sqrt(2)).
  return times(static_cast<float>(exponent), kLn2) + log_ratio((rest - 1) / (rest + 1));
}

/// Returns exp(x) for x in [-80, 0]. The relative error is below 2e-7 * (2 + |x|).
HALFWEIGHT_SHARED inline float exact_exp(float x) {
  const int exponent = static_cast<int>(times(x, kLog2E) - 0.5F);
  const float rest = x - times(static_cast<float>(exponent), kLn2);  // Within ln(2) / 2 of 0.
  const float power = horner(rest, 1.0F, 1.0F, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720);
  return cast_bits<float>(cast_bits<int>(power) + (exponent * (1 << kMantissaBits)));
}

}  // namespace halfweight::sampling
