// Matrices for the tests of the tile formats, on the host and on the GPU.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "base/half.h"
#include "base/text.h"
#include "format/quantized.h"
#include "format/row_scale.h"
#include "support/codecs.h"
#include "support/masks.h"

namespace halfweight::test {

struct Coding {
  format::Codec codec;
  DType dtype;
};

/// Every codec, in each type that it supports.
inline std::vector<Coding> every_coding() {
  std::vector<Coding> codings;
  for (const auto& [name, codec] : format::kCodecs) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      if (supports(codec, dtype)) codings.push_back({codec, dtype});
    }
  }
  return codings;
}

inline std::string label(const Coding& coding) {
  std::string name(name_of(coding.codec));
  std::ranges::replace(name, '-', '_');
  return text(name, coding.dtype == DType::kBFloat16 ? "_bf16" : "_fp16");
}

inline std::vector<Half> without_negative_zeros(std::vector<Half> values) {
  for (Half& value : values) value = format::is_zero(value) ? 0 : value;
  return values;
}

struct Sample {
  std::string name;
  int rows = 0;
  int columns = 0;
  std::vector<Half> weights;

  /// What a product must use.
  [[nodiscard]] std::vector<float> multiplied(Coding coding) const {
    if (const std::optional<format::Quantization> rounding = format::rounding_of(coding.codec, columns)) {
      std::vector<float> result = dequantize(*rounding, quantize(*rounding, weights, columns, coding.dtype), columns);
      // The decoder applies a group's scale in the 16-bit type. A row's only scale is applied in float32.
      for (float& weight : result) {
        if (rounding->groups(columns) > 1) weight = format::float_format(coding.dtype).round(weight);
      }
      return result;
    }
    if (is_quantized(coding.codec)) return quantized(weights, columns, coding.dtype);
    std::vector<float> result(weights.size());
    std::ranges::transform(without_negative_zeros(weights), result.begin(),
                           [&](Half value) { return to_float(value, coding.dtype); });
    return result;
  }

  /// What unpacking must return.
  [[nodiscard]] std::vector<Half> unpacked(Coding coding) const {
    if (!is_quantized(coding.codec)) return without_negative_zeros(weights);
    std::vector<Half> result(weights.size());
    std::ranges::transform(multiplied(coding), result.begin(),
                           [&](float value) { return format::float_format(coding.dtype).encode(value); });
    return result;
  }
};

/// Rows differ in size, and one weight in 200 is far smaller or 1000 times larger than the rest.
inline Sample random_sample(int rows, int columns, DType dtype, const Density& density, unsigned seed = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, 0.02F);
  Sample sample{.name = text(rows, " x ", columns), .rows = rows, .columns = columns};
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      const auto luck = random() % 400;
      const float rare = luck == 0 ? 1000 : 1e-7F;
      const float value = std::ldexp(normal(random), (row % 7) - 3) * (luck < 2 ? rare : 1);
      const bool kept = std::bernoulli_distribution(density(row, column))(random);
      sample.weights.push_back(to_half(kept ? value : value * 0, dtype));
    }
  }
  return sample;
}

/// Prunes a sample until it keeps a 2:4 or three-layer codec on the GPU. Three-layer tiles then just fit a stage.
inline Sample suited_to(format::Codec codec, Sample sample) {
  if (codec.mask != format::Mask::kTwoFour && !has_slots(codec)) return sample;
  const auto [width, most] = codec.mask == format::Mask::kTwoFour ? std::pair{4, 2} : std::pair{128, 92};
  for (int row = 0; row < sample.rows; ++row) {
    for (int first = 0; first < sample.columns; first += width) {
      int kept = 0;
      for (int i = 0; i < width; ++i) {
        const int column = first + (((i * 3) + row + (first / width)) % width);
        if (column >= sample.columns) continue;
        Half& weight = sample.weights[(static_cast<std::size_t>(row) * sample.columns) + column];
        if (!format::is_zero(weight) && ++kept > most) weight = 0;
      }
    }
  }
  return sample;
}

/// Every mask, and shapes on both sides of each boundary of the layout.
inline std::vector<Sample> ordinary_samples(DType dtype) {
  std::vector<Sample> samples;
  for (const auto& [name, density] : every_mask()) {
    samples.push_back(random_sample(136, 300, dtype, density));
    samples.back().name = name;
  }
  for (const auto& [rows, columns] : {std::pair{1, 1}, {7, 129}, {64, 128}, {65, 127}, {257, 9}, {520, 1030}}) {
    samples.push_back(random_sample(rows, columns, dtype, uniform(0.5)));
    samples.push_back(random_sample(rows, columns, dtype, uniform(1)));
  }
  return samples;
}

/// Subnormals and the largest finite values: among ordinary weights, in rows of their own, and together.
inline std::vector<Sample> extreme_samples(DType dtype) {
  const unsigned largest = dtype == DType::kBFloat16 ? 0x7F7F : 0x7BFF;
  std::mt19937 random(3);
  const auto signed_below = [&](unsigned top, unsigned spread) {
    return static_cast<Half>((top - (random() % spread)) | (random() & 0x8000U));
  };
  Sample scattered = random_sample(70, 200, dtype, uniform(1));
  scattered.name = "scattered extremes";
  for (int i = 0; i < std::ssize(scattered.weights); ++i) {
    const int row = i / scattered.columns;
    if (row == 5 || (row % 2 == 0 && i % 61 == 0)) scattered.weights[i] = signed_below(0x7F, 0x7F);
    if (row == 7 || (row % 3 == 0 && i % 67 == 0)) scattered.weights[i] = signed_below(largest, 3);
  }
  Sample any = scattered;
  any.name = "any finite bits";
  for (Half& value : any.weights) value = signed_below(largest, largest + 1);
  return {scattered, any};
}

/// A grouped codec's scales have a limit, and those of one row have less range than the weights' type. So each of these
/// rows lies at one place in that range, from the subnormals up to the largest values that the codec takes.
inline Sample extreme_rows(DType dtype) {
  constexpr int kRows = 70;
  const int largest = dtype == DType::kBFloat16 ? 0x7C7F : 0x7BFF;
  std::mt19937 random(3);
  Sample sample{.name = "extreme rows", .rows = kRows, .columns = 200};
  for (int i = 0; i < kRows * sample.columns; ++i) {
    const int top = 0x7F + ((largest - 0x7F) * (i / sample.columns) / (kRows - 1));
    sample.weights.push_back((top - (random() % std::min(top, 0x400))) | (random() & 0x8000U));
  }
  return sample;
}

inline std::vector<Sample> extreme_samples(Coding coding) {
  return is_grouped(coding.codec) ? std::vector{extreme_rows(coding.dtype)} : extreme_samples(coding.dtype);
}

}  // namespace halfweight::test
