// What `--activations fp8` computes. Every back end, and the reference of the tests, takes its rules from here.
//
// It concerns the GEMMs of the model's blocks, in steps with so many tokens that arithmetic limits them. Such a GEMM
// multiplies e4m3 levels, and applies the scales to its float32 sums:
//
//   out[token][row] = x_scale[token] * sum over columns of x_level[token][column] * weight[row][column]
//
// Each token's input has one scale, which is computed from that input alone, so nothing is calibrated. An FP8 matrix
// keeps its own levels and scales. Any other matrix is rounded by the same rule as x, with a scale for each row,
// starting from its weights in the model's 16-bit type.
//
// The scales are powers of two. So a value's rounding does not depend on the other values, unless it is over 14,000
// times smaller than the largest of them, and two inputs that nearly agree get nearly the same levels.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <span>

#include "format/quantized.h"

namespace halfweight::format {

/// Tensor cores apply a matrix's scales between their passes over this many columns.
inline constexpr int kFp8GroupMultiple = 128;

/// Whether FP8 GEMMs take a matrix's levels as they are. `quantization` is the checkpoint's, or else `rounding_of` the
/// matrix's `Values`.
inline bool keeps_fp8_levels(const std::optional<Quantization>& quantization) {
  return quantization && quantization->type == LevelType::kFp8 && quantization->group_size % kFp8GroupMultiple == 0;
}

/// From this many tokens in a step, FP8 pays even for a matrix that has to be rounded anew for each GEMM.
inline constexpr int kFp8TokensForAnyWeights = 512;

/// The fewest tokens of a step in which a matrix is multiplied in FP8. Smaller steps stay exact: memory limits them, or
/// they would lose more time in rounding the weights than they gain. A GPU rounds int4 weights while it multiplies,
/// unless it holds them as 2:4, in which case it waits for `kFp8TokensForAnyWeights`.
inline int least_fp8_tokens(const std::optional<Quantization>& quantization) {
  if (keeps_fp8_levels(quantization)) return 65;
  return quantization && quantization->type == LevelType::kInt4 ? 129 : kFp8TokensForAnyWeights;
}

/// The scale of a token's input, or of a row of weights.
class Fp8Scale {
 public:
  /// The bits of a value without its sign. They order values by magnitude, with infinity and NaN last.
  HALFWEIGHT_SHARED static constexpr std::uint32_t magnitude(float value) {
    return std::bit_cast<std::uint32_t>(value) & 0x7FFFFFFFU;
  }

  /// The smallest power of two, from 2^-126 on, that brings the `largest` magnitude within the range of e4m3.
  HALFWEIGHT_SHARED constexpr explicit Fp8Scale(std::uint32_t largest)
      : exponent_(std::max(static_cast<int>((largest + kCarry) >> 23U) - kTopExponent, 1)),
        is_finite_(largest < kInfinity) {}

  /// It is NaN if a value was not finite, so that an earlier overflow still shows in the logits.
  [[nodiscard]] HALFWEIGHT_SHARED constexpr float value() const {
    return std::bit_cast<float>(is_finite_ ? static_cast<std::uint32_t>(exponent_) << 23U : kNan);
  }
  /// A value times this is rounded to its level.
  [[nodiscard]] HALFWEIGHT_SHARED constexpr float inverse() const {
    return std::bit_cast<float>(static_cast<std::uint32_t>(254 - exponent_) << 23U);
  }
  /// The e4m3 bits nearest to a value, with ties to even.
  [[nodiscard]] HALFWEIGHT_SHARED constexpr std::uint8_t level(float exact) const {
    return is_finite_ ? static_cast<std::uint8_t>(e4m3().encode(exact * inverse())) : 0;
  }

 private:
  /// `kLargestFp8` is 1.75 * 2^8. Adding `kCarry` raises the exponent of exactly the mantissas above 1.75.
  static constexpr int kTopExponent = 8;
  static constexpr std::uint32_t kCarry = 0x1FFFFF;
  static constexpr std::uint32_t kInfinity = 0x7F800000;
  static constexpr std::uint32_t kNan = 0x7FC00000;

  /// As a float32 holds it, with its bias.
  int exponent_;
  bool is_finite_;
};

/// Replaces a token's input, or a row of weights, with the values that its levels stand for. A 16-bit GEMM of such
/// values computes what the FP8 GEMM does.
template <typename Real>
void round_to_fp8(std::span<Real> values) {
  std::uint32_t largest = 0;
  for (const Real value : values) largest = std::max(largest, Fp8Scale::magnitude(static_cast<float>(value)));
  const Fp8Scale scale(largest);
  for (Real& value : values) value = Real{e4m3().decode(scale.level(static_cast<float>(value)))} * scale.value();
}

}  // namespace halfweight::format
