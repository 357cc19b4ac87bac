#pragma once

// Marks a function that host and device code share.
#if defined(__CUDACC__) || defined(__HIP__)
#define HALFWEIGHT_SHARED __host__ __device__
#else
#define HALFWEIGHT_SHARED
#endif

namespace halfweight {

template <typename T>
HALFWEIGHT_SHARED constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
HALFWEIGHT_SHARED constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace halfweight
