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
};

/// How many of a GEMM's outputs go into one value of the activation.
constexpr int inputs_of(Activation activation) {
  switch (activation) {
    case Activation::kSwiGlu:
      return 2;
    case Activation::kRelu:
    case Activation::kNone:
      return 1;
  }
  return 0;
}

/// The compiler does not check switches in GPU code, so each kernel that applies activations asserts this count.
inline constexpr int kActivations = 3;
static_assert(inputs_of(Activation{kActivations}) == 0, "count the new activation");

}  // namespace halfweight
