// Quantized matrices as checkpoints have them, for tests on the host and on the GPU.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "base/half.h"
#include "base/text.h"
#include "format/quantized.h"
#include "support/masks.h"

namespace halfweight::test {

struct QuantizedKind {
  format::LevelType type = format::LevelType::kInt4;
  int group_size = 0;
  bool has_zero_points = false;
  /// The scales are float32 values that no 16-bit type holds.
  bool has_wide_scales = false;
};

inline std::vector<QuantizedKind> every_kind(format::LevelType type) {
  std::vector<QuantizedKind> kinds;
  for (const int group_size : {0, 32, 64, 96, 128, 256}) {
    for (const bool wide : {false, true}) {
      kinds.push_back({type, group_size, false, wide});
      if (!is_float(type)) kinds.push_back({type, group_size, true, wide});
    }
  }
  return kinds;
}

struct QuantizedSample {
  std::string name;
  int rows = 0;
  int columns = 0;
  format::Quantization quantization;
  format::QuantizedRows stored;

  [[nodiscard]] std::vector<float> weights() const { return dequantize(quantization, stored, columns); }

  void shuffle_columns() {
    quantization.column_order.resize(columns);
    std::iota(quantization.column_order.begin(), quantization.column_order.end(), 0);
    std::ranges::shuffle(quantization.column_order, std::mt19937(columns));
  }
};

/// Every level occurs. Scales have both signs, and one in 20 is zero or 1000 times larger than the rest.
inline QuantizedSample quantized_sample(const QuantizedKind& kind, int rows, int columns, DType dtype,
                                        const Density& density = uniform(1)) {
  QuantizedSample sample{
      .name = text(rows, " x ", columns, " in groups of ", kind.group_size, kind.has_zero_points ? ", zero points" : "",
                   kind.has_wide_scales ? ", wide" : ""),
      .rows = rows,
      .columns = columns,
      .quantization = {kind.type, kind.group_size, kind.has_zero_points}};
  std::mt19937 random(rows + columns);
  const unsigned levels = 1U << bits_of(kind.type);
  const int width = sample.quantization.group_columns(columns);
  std::uint8_t zero_point = default_zero_point(kind.type);
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      if (column % width == 0) {
        const auto luck = random() % 40;
        const float rare = luck == 0 ? 1000 : 0;
        const float scale = std::uniform_real_distribution<float>(0.02F, 0.2F)(random) / static_cast<float>(levels) *
                            (luck < 2 ? rare : 1) * (luck % 3 == 0 ? -1 : 1);
        sample.stored.scales.push_back(kind.has_wide_scales ? scale : to_float(to_half(scale, dtype), dtype));
        if (kind.has_zero_points) sample.stored.zero_points.push_back(zero_point = random() % levels);
      }
      const unsigned level = random() % levels;
      const bool is_nan = kind.type == format::LevelType::kFp8 && level % 128 == 127;
      const bool kept = std::bernoulli_distribution(density(row, column))(random) && !is_nan;
      sample.stored.levels.push_back(kept ? level : zero_point);
    }
  }
  return sample;
}

/// A 2:4 mask whose four columns have two non-zeros in every arrangement, and often fewer.
inline double two_of_four(std::int64_t row, std::int64_t column) {
  constexpr std::array kPairs{0x3U, 0x5U, 0x6U, 0x9U, 0xAU, 0xCU};
  return ((kPairs[(row + (column / 4 * (row + 1))) % 6] >> (column % 4)) & 1U) != 0 ? 0.8 : 0;
}

/// How far a weight may be from `exact` after one rounding to `dtype`. A wide scale adds its own small error.
inline double rounding_bound(float exact, DType dtype) {
  return dtype == DType::kBFloat16 ? std::abs(exact) * 0x1.04p-8 : (std::abs(exact) * 0x1.04p-11) + 0x1.1p-24;
}

}  // namespace halfweight::test
