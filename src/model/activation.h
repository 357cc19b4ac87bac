#pragma once

#include <cstdint>

namespace halfweight {

enum class Activation : std::uint8_t {
  /// silu(gate) * up.
  kSwiGlu,
  /// max(up, 0). NaN stays NaN.
  kRelu,
  /// The GEMM's output as it is.
  kNone,
  /// gelu(gate) * up, with the tanh form of GELU, which equals x * sigmoid(x * (kGeluLinear + kGeluCubic * x * x)).
  kGeGlu,
  /// g * sigmoid(kClampedSwiGluSlope * g) * (u + 1), where g is the gate, capped at `kClampedSwiGluLimit`, and u is the
  /// up value, clamped to plus or minus that limit. NaN stays NaN.
  kClampedSwiGlu,
};

/// 2 sqrt(2 / pi), and 0.044715 times that.
inline constexpr float kGeluLinear = 1.5957691216F;
inline constexpr float kGeluCubic = 0.0713548163F;
inline constexpr float kClampedSwiGluSlope = 1.702F;
inline constexpr float kClampedSwiGluLimit = 7;

/// How many of a GEMM's outputs go into one value of the activation.
constexpr int inputs_of(Activation activation) {
  switch (activation) {
    case Activation::kSwiGlu:
    case Activation::kGeGlu:
    case Activation::kClampedSwiGlu:
      return 2;
    case Activation::kRelu:
    case Activation::kNone:
      return 1;
  }
  return 0;
}

/// The compiler does not check switches in GPU code, so each kernel that applies activations asserts this count.
inline constexpr int kActivations = 5;
static_assert(inputs_of(Activation{kActivations}) == 0, "count the new activation");

}  // namespace halfweight
