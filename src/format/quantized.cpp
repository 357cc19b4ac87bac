#include "format/quantized.h"

#include <numeric>

#include "base/parallel.h"

namespace halfweight::format {

QuantizedView view_of(const Quantization& quantization, const QuantizedRows& rows, int columns) {
  return {.type = quantization.type,
          .rows = static_cast<int>(rows.scales.size() / quantization.groups(columns)),
          .columns = columns,
          .group_columns = quantization.group_columns(columns),
          .levels = rows.levels.data(),
          .scales = rows.scales.data(),
          .zero_points = quantization.has_zero_points ? rows.zero_points.data() : nullptr};
}

QuantizedRows quantize(const Quantization& quantization, std::span<const std::uint16_t> weights, int columns,
                       DType dtype) {
  const std::int64_t rows = std::ssize(weights) / columns;
  const int groups = quantization.groups(columns);
  const int width = quantization.group_columns(columns);
  QuantizedRows result{.levels = std::vector<std::uint8_t>(weights.size()),
                       .scales = std::vector<float>(rows * groups),
                       .zero_points = std::vector<std::uint8_t>(quantization.has_zero_points ? rows * groups : 0)};
  parallel_for(rows, [&](std::int64_t row) {
    for (int group = 0, column = 0; group < groups; ++group, column += width) {
      const std::int64_t first = (row * columns) + column;
      const LevelGrid grid = quantize_group(quantization.type, quantization.has_zero_points, &weights[first],
                                            std::min(width, columns - column), dtype, &result.levels[first]);
      result.scales[(row * groups) + group] = grid.scale;
      if (quantization.has_zero_points) result.zero_points[(row * groups) + group] = grid.zero_point;
    }
  });
  return result;
}

std::vector<float> dequantize(const Quantization& quantization, const QuantizedRows& rows, int columns) {
  const QuantizedView view = view_of(quantization, rows, columns);
  const std::vector<std::int32_t>& order = quantization.column_order;
  std::vector<float> weights(rows.levels.size());
  parallel_for(view.rows, [&](std::int64_t row) {
    for (int group = 0, column = 0; column < columns; ++group) {
      const LevelGrid grid = view.grid(static_cast<int>(row), group);
      for (const int end = std::min(columns, column + view.group_columns); column < end; ++column) {
        weights[(row * columns) + (order.empty() ? column : order[column])] =
            grid.value(view.level(static_cast<int>(row), column));
      }
    }
  });
  return weights;
}

std::optional<Quantization> rounding_of(Codec codec, int columns) {
  if (!is_grouped(codec)) return std::nullopt;
  const LevelType type = level_type_of(codec.values);
  return Quantization{.type = type,
                      .group_size = type == LevelType::kFp8 ? 0 : std::max(std::gcd(columns, 128), kGroupMultiple)};
}

std::optional<Quantization> rounding_of(Values values, int columns) {
  switch (values) {
    case Values::kInt4:
      return rounding_of(Codec{.values = ValueCode::kInt4}, columns);
    case Values::kFp8:
      return rounding_of(Codec{.values = ValueCode::kFp8}, columns);
    case Values::kExact:
    case Values::kInt8:
      break;
  }
  return std::nullopt;
}

ValueCode value_code_of(const Quantization& quantization) {
  switch (quantization.type) {
    case LevelType::kInt4:
      return ValueCode::kInt4;
    case LevelType::kFp8:
      return ValueCode::kFp8;
    case LevelType::kFp4:
      return ValueCode::kFp4;
    case LevelType::kInt8:
      break;
  }
  return quantization.has_zero_points || quantization.group_size != 0 ? ValueCode::kGroupedInt8 : ValueCode::kInt8;
}

}  // namespace halfweight::format
