#pragma once

#include "backend/cpu/kernels/tile.h"

namespace halfweight::cpu {

/// e^x for x <= 0, to about float's precision. It is 0 below the normal range, and NaN for NaN.
template <typename Isa>
typename Isa::Floats exp_nonpositive(typename Isa::Floats x) {
  using Floats = typename Isa::Floats;
  constexpr float kLog2E = std::numbers::log2e_v<float>;
  // ln 2 in two parts, the first short enough that its multiples are exact.
  constexpr float kLn2High = 355.0F / 512;
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits, here with the exponent's bias.
  constexpr float kRounder = 0x1.8p23F + 127;
  // e^-88 is about 2^-127. That power has an exponent field of zero, so the result is 0.
  const Floats lowest = Isa::broadcast(-88);

  x = x < lowest ? lowest : x;
  const Floats shifted = Isa::fma(x, Isa::broadcast(kLog2E), Isa::broadcast(kRounder));
  const Floats power = shifted - kRounder;
  const Floats rest = Isa::fma(power, Isa::broadcast(-kLn2Low), Isa::fma(power, Isa::broadcast(-kLn2High), x));
  Floats series = Isa::broadcast(1.0F / 5040);
#pragma GCC unroll 7
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = Isa::fma(series, rest, Isa::broadcast(term));
  }
  return series * reinterpret_cast<Floats>(reinterpret_cast<typename Isa::Bits>(shifted) << 23);
}

template <typename Isa>
float sum_lanes(typename Isa::Floats vector) {
  float sum = 0;
  for (int lane = 0; lane < Isa::kLanes; ++lane) sum += vector[lane];
  return sum;
}

/// value * sigmoid(x).
template <typename Isa>
typename Isa::Floats times_sigmoid(typename Isa::Floats value, typename Isa::Floats x) {
  const auto decay = exp_nonpositive<Isa>(x < 0 ? x : -x);
  return (x < 0 ? value * decay : value) / (decay + 1);
}

template <typename Isa, Activation kActivation>
typename Isa::Floats gate_vector(typename Isa::Floats gate, typename Isa::Floats up) {
  if constexpr (kActivation == Activation::kGeGlu) {
    return times_sigmoid<Isa>(gate, gate * ((gate * gate * kGeluCubic) + kGeluLinear)) * up;
  } else if constexpr (kActivation == Activation::kClampedSwiGlu) {
    const auto limit = Isa::broadcast(kClampedSwiGluLimit);
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up;
    up = up < -limit ? -limit : up;
    return times_sigmoid<Isa>(gate, gate * kClampedSwiGluSlope) * (up + 1);
  } else {
    return times_sigmoid<Isa>(gate, gate) * up;
  }
}

template <typename Isa, Activation kActivation>
void gate(const float* gate, const float* up, std::int64_t count, float* out) {
  std::int64_t i = 0;
  for (; i + Isa::kLanes <= count; i += Isa::kLanes) {
    store<Isa>(out + i, gate_vector<Isa, kActivation>(load<Isa>(gate + i), load<Isa>(up + i)));
  }
  for (; i < count; ++i) out[i] = gate_vector<Isa, kActivation>(Isa::broadcast(gate[i]), Isa::broadcast(up[i]))[0];
}

template <typename Isa>
void activate(Activation activation, const float* in, std::int64_t count, float* out) {
  switch (activation) {
    case Activation::kSwiGlu:
      return gate<Isa, Activation::kSwiGlu>(in, in + count, count, out);
    case Activation::kGeGlu:
      return gate<Isa, Activation::kGeGlu>(in, in + count, count, out);
    case Activation::kClampedSwiGlu:
      return gate<Isa, Activation::kClampedSwiGlu>(in, in + count, count, out);
    case Activation::kRelu:
      for (std::int64_t i = 0; i < count; ++i) out[i] = in[i] < 0 ? 0 : in[i];
      return;
    case Activation::kNone:
      std::copy_n(in, count, out);
  }
}

/// cap * tanh(x / cap), within a few times cap * epsilon.
template <typename Isa>
typename Isa::Floats cap_vector(typename Isa::Floats x, float cap) {
  const auto decay = exp_nonpositive<Isa>((x < 0 ? x : -x) * (2 / cap));
  const auto magnitude = (1 - decay) / (1 + decay) * cap;
  return (x < 0 ? -magnitude : magnitude) + (x * 0);  // The product turns an infinity into NaN.
}

template <typename Isa>
void soft_cap(float* values, std::int64_t count, float cap) {
  std::int64_t i = 0;
  for (; i + Isa::kLanes <= count; i += Isa::kLanes)
    store<Isa>(values + i, cap_vector<Isa>(load<Isa>(values + i), cap));
  for (; i < count; ++i) values[i] = cap_vector<Isa>(Isa::broadcast(values[i]), cap)[0];
}

template <typename Isa>
float sum_of_squares(const float* values, std::int64_t count) {
  constexpr std::int64_t kChains = 4;
  typename Isa::Floats sums[kChains] = {};
  std::int64_t i = 0;
  for (; i + (kChains * Isa::kLanes) <= count; i += kChains * Isa::kLanes) {
#pragma GCC unroll 4
    for (std::int64_t chain = 0; chain < kChains; ++chain) {
      const auto vector = load<Isa>(values + i + (chain * Isa::kLanes));
      sums[chain] = Isa::fma(vector, vector, sums[chain]);
    }
  }
  float sum = sum_lanes<Isa>((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; i < count; ++i) sum += values[i] * values[i];
  return sum;
}

template <typename Isa>
void narrow(const float* values, std::int64_t count, DType dtype, Half* out, std::int64_t stride) {
  const Half infinity = to_half(std::numeric_limits<float>::infinity(), dtype);
  constexpr Half kMagnitude = 0x7FFF;  // A NaN in both types.
  for (std::int64_t i = 0; i < count; ++i) {
    const Half rounded = to_half(values[i], dtype);
    out[i * stride] = (rounded & kMagnitude) == infinity ? kMagnitude : rounded;
  }
}

}  // namespace halfweight::cpu
