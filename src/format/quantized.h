// Quantized matrices as checkpoints describe them, and the round-to-nearest quantizer that host and device share.
//
// A *level* is a weight's stored number. A *group* is consecutive columns of one row, which share a scale and a zero
// point. A weight is (level - zero point) * scale for the integer types, and for FP8 and FP4 it is the
// level's value as a float, times the scale.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "format/codec.h"
#include "format/int8.h"
#include "format/small_float.h"

namespace halfweight::format {

/// `kFp8` is e4m3fn. Its two NaNs, 0x7F and 0xFF, must not occur. `kFp4` is e2m1, as in MXFP4.
enum class LevelType : std::uint8_t { kInt4, kInt8, kFp8, kFp4 };

/// Kernels take groups of a multiple of this many columns, or of a whole row.
inline constexpr int kGroupMultiple = 32;
inline constexpr float kLargestFp8 = 448;
inline constexpr float kLargestFp4 = 6;

HALFWEIGHT_SHARED constexpr int bits_of(LevelType type) {
  switch (type) {
    case LevelType::kInt4:
    case LevelType::kFp4:
      return 4;
    case LevelType::kInt8:
    case LevelType::kFp8:
      break;
  }
  return 8;
}
HALFWEIGHT_SHARED constexpr bool is_float(LevelType type) {
  switch (type) {
    case LevelType::kFp8:
    case LevelType::kFp4:
      return true;
    case LevelType::kInt4:
    case LevelType::kInt8:
      break;
  }
  return false;
}
/// The format and the largest value of a type that `is_float`.
HALFWEIGHT_SHARED constexpr SmallFloat float_format(LevelType type) {
  return type == LevelType::kFp8 ? e4m3() : e2m1();
}
HALFWEIGHT_SHARED constexpr float largest_of(LevelType type) {
  return type == LevelType::kFp8 ? +kLargestFp8 : +kLargestFp4;
}
/// The zero point of a matrix that stores none. That of a float type is the level of 0.0.
HALFWEIGHT_SHARED constexpr std::uint8_t default_zero_point(LevelType type) {
  return is_float(type) ? 0 : 1U << (bits_of(type) - 1);
}

struct Quantization {
  LevelType type = LevelType::kInt4;
  /// The columns of a group; 0 is the whole row. The last group may be short.
  int group_size = 0;
  bool has_zero_points = false;
  /// GPTQ's `desc_act`: stored column i is the model's column `column_order[i]`. Empty for the natural order.
  std::vector<std::int32_t> column_order;

  bool operator==(const Quantization&) const = default;
  [[nodiscard]] int group_columns(int columns) const { return group_size == 0 ? columns : group_size; }
  [[nodiscard]] int groups(int columns) const { return ceil_div(columns, group_columns(columns)); }
};

/// Row-major, with the columns in stored order. The scale of a tensor or a block is repeated for each of its rows.
struct QuantizedRows {
  /// One byte a weight: an unsigned level, or the bits of a float.
  std::vector<std::uint8_t> levels;
  /// rows x groups. They are finite, and may be negative.
  std::vector<float> scales;
  /// rows x groups, or empty. Each is a level.
  std::vector<std::uint8_t> zero_points;
};

/// The values that the levels of one group stand for.
struct LevelGrid {
  LevelType type = LevelType::kInt4;
  float scale = 0;
  std::uint8_t zero_point = 0;

  /// The grid for weights from `lowest` to `highest`. It has a level for 0, and its scale is a value of `dtype`.
  /// Without a zero point, an integer type has one level more below 0 than above. The weight of the largest magnitude
  /// takes that level, so the scale is negative if that weight is positive.
  HALFWEIGHT_SHARED static LevelGrid covering(LevelType type, bool has_zero_point, float lowest, float highest,
                                              DType dtype) {
    lowest = std::min(lowest, 0.0F), highest = std::max(highest, 0.0F);
    LevelGrid grid{.type = type, .zero_point = default_zero_point(type)};
    if (lowest == highest) return grid;
    const auto steps = static_cast<float>((1 << bits_of(type)) - 1);
    const float reach = is_float(type) ? largest_of(type) : static_cast<float>(grid.zero_point);
    const float exact = has_zero_point ? (highest / steps) - (lowest / steps) : std::max(highest, -lowest) / reach;
    grid.scale = float_format(dtype).decode(std::max(float_format(dtype).encode(exact), 1U));
    if (has_zero_point) {
      grid.zero_point = LevelGrid{.type = type, .scale = grid.scale}.nearest(-lowest);
    } else if (!is_float(type) && highest > -lowest) {
      grid.scale = -grid.scale;
    }
    return grid;
  }

  [[nodiscard]] HALFWEIGHT_SHARED float value(std::uint8_t level) const {
    return (is_float(type) ? float_format(type).decode(level) : static_cast<float>(level - zero_point)) * scale;
  }

  /// Whether the level stands for zero at any scale.
  [[nodiscard]] HALFWEIGHT_SHARED bool is_zero(std::uint8_t level) const {
    return level == zero_point || (is_float(type) && level == float_format(type).sign());
  }

  /// The level nearest to a finite weight. A zero stays a zero.
  [[nodiscard]] HALFWEIGHT_SHARED std::uint8_t nearest(float weight) const {
    const float steps = scale == 0 ? 0 : weight / scale;
    if (is_float(type)) return float_format(type).encode(std::clamp(steps, -largest_of(type), largest_of(type)));
    constexpr float kRounder = 0x1.8p23F;  // A sum with it has no fraction, so it is rounded with ties to even.
    const auto below = static_cast<float>(zero_point);
    const float within = std::clamp(steps, -below, static_cast<float>((1 << bits_of(type)) - 1) - below);
    return static_cast<std::uint8_t>((within + kRounder) - kRounder + below);
  }
};

/// The arrays of a `QuantizedRows`, in the memory of the host or of a device.
struct QuantizedView {
  LevelType type = LevelType::kInt4;
  int rows = 0;
  int columns = 0;
  int group_columns = 0;
  const std::uint8_t* levels = nullptr;
  const float* scales = nullptr;
  /// Null if there are none.
  const std::uint8_t* zero_points = nullptr;

  [[nodiscard]] HALFWEIGHT_SHARED int groups() const { return ceil_div(columns, group_columns); }
  [[nodiscard]] HALFWEIGHT_SHARED std::uint8_t level(int row, int column) const {
    return levels[(static_cast<std::size_t>(row) * columns) + column];
  }
  [[nodiscard]] HALFWEIGHT_SHARED LevelGrid grid(int row, int group) const {
    const std::size_t index = (static_cast<std::size_t>(row) * groups()) + group;
    return {type, scales[index], zero_points == nullptr ? default_zero_point(type) : zero_points[index]};
  }
  /// Bit i is set unless the level of column `first + i` is a zero or past the row's end. `first` is a multiple of 4.
  [[nodiscard]] HALFWEIGHT_SHARED unsigned nonzeros_of_four(int row, int first) const {
    const LevelGrid own = grid(row, first / group_columns);
    unsigned mask = 0;
    for (int i = 0; i < 4 && first + i < columns; ++i) mask |= own.is_zero(level(row, first + i)) ? 0 : 1U << i;
    return mask;
  }
  /// Whether more than two of those four are non-zeros, so that the matrix is not 2:4.
  [[nodiscard]] HALFWEIGHT_SHARED bool has_surplus(int row, int first) const {
    const unsigned mask = nonzeros_of_four(row, first);
    const unsigned after_first = mask & (mask - 1);
    return (after_first & (after_first - 1)) != 0;
  }
};

QuantizedView view_of(const Quantization& quantization, const QuantizedRows& rows, int columns);

/// Rounds the `count` weights of one group to their nearest levels, and returns the group's grid.
HALFWEIGHT_SHARED inline LevelGrid quantize_group(LevelType type, bool has_zero_point, const std::uint16_t* weights,
                                                  int count, DType dtype, std::uint8_t* levels) {
  float lowest = 0;
  float highest = 0;
  for (int i = 0; i < count; ++i) {
    const float weight = float_format(dtype).decode(weights[i]);
    lowest = std::min(lowest, weight), highest = std::max(highest, weight);
  }
  const LevelGrid grid = LevelGrid::covering(type, has_zero_point, lowest, highest, dtype);
  for (int i = 0; i < count; ++i) levels[i] = grid.nearest(float_format(dtype).decode(weights[i]));
  return grid;
}

/// Rounds row-major weights to nearest, on all threads. `quantization` must have the natural column order.
QuantizedRows quantize(const Quantization& quantization, std::span<const std::uint16_t> weights, int columns,
                       DType dtype);
/// Row-major, with the columns in the model's order.
std::vector<float> dequantize(const Quantization& quantization, const QuantizedRows& rows, int columns);

/// How a grouped codec rounds 16-bit weights at load, without zero points: FP8 with a scale for each row, and others
/// in groups of 128, or of 64 or 32 where that does not divide `columns`. Nothing for any other codec.
std::optional<Quantization> rounding_of(Codec codec, int columns);
/// The same for `Values::kInt4` and `Values::kFp8`.
std::optional<Quantization> rounding_of(Values values, int columns);

/// The value code that holds a matrix's levels unchanged.
ValueCode value_code_of(const Quantization& quantization);

/// The levels of a grouped value code.
HALFWEIGHT_SHARED constexpr LevelType level_type_of(ValueCode code) {
  switch (code) {
    case ValueCode::kInt4:
      return LevelType::kInt4;
    case ValueCode::kFp4:
      return LevelType::kFp4;
    case ValueCode::kFp8:
      return LevelType::kFp8;
    case ValueCode::kGroupedInt8:
    case ValueCode::kBits16:  // These three are not grouped.
    case ValueCode::kBits12:
    case ValueCode::kInt8:
      break;
  }
  return LevelType::kInt8;
}

}  // namespace halfweight::format
