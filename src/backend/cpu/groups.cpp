#include "backend/cpu/groups.h"

#include <algorithm>
#include <cstring>

#include "base/portable.h"

namespace halfweight::cpu {
namespace {

using format::LevelType;

/// A level or zero point is stored XOR this, which subtracts 128 from one of int8.
std::uint8_t flip_of(LevelType type) { return type == LevelType::kInt8 ? format::kLevelBias : 0; }

/// Where the byte that holds a level lies within its panel.
std::int64_t level_at(LevelType type, std::int64_t row, std::int64_t column) {
  if (bits_of(type) == 8) return (column * kPanelRows) + row;
  return (((column / kWordColumns * kPanelRows) + row) * 4) + (column % 4);
}

/// Packs one row's levels of the chunk that starts at `column`.
void pack_chunk(LevelType type, const std::uint8_t* levels, std::int64_t row, std::int64_t column,
                std::uint8_t* panel) {
  if (bits_of(type) == 8) {
    for (std::int64_t c = 0; c < kChunkColumns; ++c) panel[level_at(type, row, column + c)] = levels[c] ^ flip_of(type);
    return;
  }
  for (std::int64_t c = 0; c < kChunkColumns; c += kWordColumns) {
    std::uint32_t halves[2];
    std::memcpy(halves, levels + c, sizeof halves);
    const std::uint32_t word = halves[0] | (halves[1] << 4U);
    std::memcpy(panel + level_at(type, row, column + c), &word, sizeof word);
  }
}

float read_scale(const Half* scales, DType type, std::int64_t index) {
  if (type != DType::kAuto) return to_float(scales[index], type);
  float scale = 0;
  std::memcpy(&scale, scales + (2 * index), sizeof scale);
  return scale;
}

}  // namespace

GroupedSizes::GroupedSizes(const format::Quantization& quantization, std::int64_t rows, std::int64_t columns)
    : panel(kPanelRows * round_up(columns, kChunkColumns) * bits_of(quantization.type) / 16),
      scale_count(round_up(rows, kPanelRows) * quantization.groups(static_cast<int>(columns))),
      zero_points_at(ceil_div(rows, kPanelRows) * panel),
      scales_at(zero_points_at + (quantization.has_zero_points ? round_up(scale_count / 2, kPanelRows) : 0)) {}

void pack_grouped_panel(const format::QuantizedView& rows, int first_row, const MatrixView& matrix, std::int64_t panel,
                        Half* values) {
  const int count = std::min<int>(kPanelRows, rows.rows - first_row);
  auto* const levels = reinterpret_cast<std::uint8_t*>(values + matrix.offsets[panel]);
  for (std::int64_t column = 0; column < matrix.columns; column += kChunkColumns) {
    for (int r = 0; r < count; ++r) {
      const std::uint8_t* from = rows.levels + ((first_row + r) * matrix.columns) + column;
      std::uint8_t padded[kChunkColumns] = {};
      if (column + kChunkColumns > matrix.columns) {
        std::copy_n(from, matrix.columns - column, padded);
        from = padded;
      }
      pack_chunk(rows.type, from, r, column, levels);
    }
  }
  auto* const zero_points = reinterpret_cast<std::uint8_t*>(values + matrix.groups.zero_points_at);
  for (int r = 0; r < count; ++r) {
    for (int group = 0; group < matrix.groups.count; ++group) {
      const format::LevelGrid grid = rows.grid(first_row + r, group);
      const std::int64_t index = (((panel * matrix.groups.count) + group) * kPanelRows) + r;
      std::memcpy(values + matrix.groups.scales_at + (2 * index), &grid.scale, sizeof grid.scale);
      if (matrix.groups.has_zero_points) zero_points[index] = grid.zero_point ^ flip_of(rows.type);
    }
  }
}

DType narrow_scales(Half* scales, std::int64_t count) {
  for (const DType type : {DType::kBFloat16, DType::kFloat16}) {
    const format::SmallFloat narrow = format::float_format(type);
    const auto fits = [&](float scale) {
      constexpr float kLargestFloat16 = 65504;
      return (type == DType::kBFloat16 || std::abs(scale) <= kLargestFloat16) && narrow.round(scale) == scale;
    };
    std::int64_t i = 0;
    while (i < count && fits(read_scale(scales, DType::kAuto, i))) ++i;
    if (i < count) continue;
    for (i = 0; i < count; ++i) scales[i] = static_cast<Half>(narrow.encode(read_scale(scales, DType::kAuto, i)));
    return type;
  }
  return DType::kAuto;
}

void read_grouped_row(const MatrixView& matrix, std::int64_t row, float* out) {
  const LevelType type = format::level_type_of(matrix.codec.values);
  const std::int64_t lane = row % kPanelRows;
  const auto* levels = matrix.panel_values<std::uint8_t>(row / kPanelRows);
  PanelGroups groups(matrix, row / kPanelRows);
  format::LevelGrid grid{.type = type, .zero_point = default_zero_point(type)};
  for (std::int64_t c = 0; c < matrix.columns; ++c) {
    if (c % kChunkColumns == 0) {
      groups.advance_to(c);
      grid.scale = read_scale(groups.scales(), groups.scale_type(), lane);
      if (groups.zero_points() != nullptr) grid.zero_point = groups.zero_points()[lane] ^ flip_of(type);
    }
    std::uint8_t level = levels[level_at(type, lane, c)] ^ flip_of(type);
    if (bits_of(type) == 4) level = c % kWordColumns < 4 ? level & 0xFU : level >> 4U;
    out[matrix.groups.column_order == nullptr ? c : matrix.groups.column_order[c]] = grid.value(level);
  }
}

}  // namespace halfweight::cpu
