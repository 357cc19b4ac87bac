// The tiles of the grouped codecs (int4, FP8 and int8 in groups), and their encoder, which host and device share.
//
// All tiles of a matrix have one size. Strips, steps, lanes and elements are those of format/tile.h.
//
//   levels   [strip][load][lane] 16 bytes, which hold four steps of int4 or two of an 8-bit type
//   then a record for each group of the tile's columns, with as many of these fields as `GroupFields` says:
//     u16 [strip][row % 8][row / 8] scales; u8 zero points in the same order (not for FP8); u16 low parts of the scales
//
// The decoder (format/grouped_decoding.h) does not convert a level. It takes the level's bits as those of a 16-bit
// float, which is the level times a tiny or large power of two, `level_unit`. The stored scales make up for that: they
// are the true ones times a power of two for each row, chosen so that they use the range of the 16-bit type well. The
// row's float32 scale, which the GEMM applies to its sums, undoes both factors. If a row is a single group, its float32
// scale is also that group's.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "format/quantized.h"
#include "format/tile.h"

namespace halfweight::format {

/// What a group's record holds. Each has the fields of those before it.
enum class GroupFields : std::uint8_t {
  /// Only for FP8 whose rows are single groups.
  kNone,
  kScales,
  kZeroPoints,
  /// For scales that the 16-bit type cannot hold. Each is the sum of two 16-bit values.
  kLowParts,
};

struct GroupLayout {
  GroupFields fields = GroupFields::kNone;
  /// The records in a tile: 1, 2 or 4. A group of another width than 128, 64 or 32 columns has several.
  std::uint8_t records = 0;
};

/// Offsets within a record.
inline constexpr int kZeroPointsAt = 2 * kTileRows;
HALFWEIGHT_SHARED constexpr int low_parts_at(LevelType type) {
  return kZeroPointsAt + (type == LevelType::kFp8 ? 0 : kTileRows);
}
HALFWEIGHT_SHARED constexpr int record_bytes(LevelType type, GroupFields fields) {
  if (fields <= GroupFields::kScales) return fields == GroupFields::kNone ? 0 : kZeroPointsAt;
  return low_parts_at(type) + (fields == GroupFields::kLowParts ? 2 * kTileRows : 0);
}
/// The place of a lane's first row among a field's entries. Its second row has the next.
HALFWEIGHT_SHARED constexpr int record_entry(int strip, int lane) { return (strip * kStepSize) + (lane / 4 * 2); }

HALFWEIGHT_SHARED constexpr int records_at(LevelType type) { return kTileRows * kTileColumns * bits_of(type) / 8; }
HALFWEIGHT_SHARED constexpr int grouped_tile_bytes(LevelType type, GroupLayout layout) {
  return records_at(type) + (layout.records * record_bytes(type, layout.fields));
}

/// The levels in each half of a 32-bit word, and also the steps in a lane's 16 bytes. A lane's elements come in pairs
/// of neighbouring columns, and the two levels of a pair lie at the same place in the two halves of a word.
HALFWEIGHT_SHARED constexpr int levels_per_half(LevelType type) { return 16 / bits_of(type); }
HALFWEIGHT_SHARED constexpr int levels_at(LevelType type, int strip, int load, int lane) {
  return ((((strip * kSteps / levels_per_half(type)) + load) * kLanes) + lane) * 16;
}

/// The int4 levels of a strip's rows 8 to 15 lie in high nibbles, and the decoder leaves them there.
HALFWEIGHT_SHARED constexpr int level_shift(LevelType type, int row) {
  return type == LevelType::kInt4 && row % kStepSize >= 8 ? 4 : 0;
}

/// The exponent of the power of two by which a decoded level exceeds its value. An integer becomes a bfloat16
/// subnormal or the low bits of the float16 1024, and FP8 keeps its exponent field, which has a smaller bias.
HALFWEIGHT_SHARED constexpr int level_unit(LevelType type, DType dtype, int row) {
  if (type == LevelType::kFp8) return dtype == DType::kBFloat16 ? 7 - 127 : 7 - 15;
  return (dtype == DType::kBFloat16 ? -133 : 0) + level_shift(type, row);
}

/// The exponent of a row's largest stored scale. It is as high as it can be without a decoded weight overflowing.
HALFWEIGHT_SHARED constexpr int top_exponent(DType dtype) { return dtype == DType::kBFloat16 ? 126 : 6; }
HALFWEIGHT_SHARED constexpr float top_scale(DType dtype) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(127 + top_exponent(dtype)) << 23U);
}

/// What a group's record holds of its scale. `reference` is the scale that becomes `top_scale`.
struct StoredScale {
  std::uint16_t high = 0;
  std::uint16_t low = 0;

  HALFWEIGHT_SHARED StoredScale(float scale, float reference, DType dtype) {
    const float exact = reference == 0 ? 0 : scale / reference * top_scale(dtype);
    high = float_format(dtype).encode(exact);
    low = float_format(dtype).encode(exact - float_format(dtype).decode(high));
  }
};

/// A quantized matrix on its way into tiles.
struct GroupedSource {
  QuantizedView matrix;
  /// For each row; see `StoredScale`.
  const float* references = nullptr;
  DType dtype = DType::kBFloat16;
  GroupLayout layout;
};

/// Writes one lane's part of a strip. `index` counts the matrix's strips, tile by tile. All calls may run at once.
HALFWEIGHT_SHARED inline void encode_grouped_lane(const GroupedSource& source, int index, int lane,
                                                  std::uint8_t* tiles) {
  const QuantizedView& matrix = source.matrix;
  const LevelType type = matrix.type;
  const int strip = index % kStrips;
  const int tiles_per_row = ceil_div(matrix.columns, kTileColumns);
  const int first_row = (index / kStrips / tiles_per_row * kTileRows) + (strip * kStepSize);
  const int first_column = index / kStrips % tiles_per_row * kTileColumns;
  std::uint8_t* const tile =
      tiles + (static_cast<std::size_t>(index / kStrips) * grouped_tile_bytes(type, source.layout));
  // Padding decodes to zero.
  const auto grid_at = [&](int row, int column) {
    const bool inside = row < matrix.rows;
    return inside ? matrix.grid(row, std::min(column, matrix.columns - 1) / matrix.group_columns) : LevelGrid{};
  };

  const int per_half = levels_per_half(type);
  for (int word = 0; word < kSteps * 4 / per_half; ++word) {
    std::uint32_t levels = 0;
    for (int i = 0; i < 2 * per_half; ++i) {
      const int pair = (word * per_half) + (i / 2);
      const int element = (pair % 4 * 2) + (i % 2);
      const int row = first_row + element_row(lane, element);
      const int column = first_column + (pair / 4 * kStepSize) + element_column(lane, element);
      const bool inside = row < matrix.rows && column < matrix.columns;
      const std::uint32_t level = inside ? matrix.level(row, column) : grid_at(row, column).zero_point;
      levels |= level << ((i / 2 * bits_of(type)) + (i % 2 * 16));
    }
    reinterpret_cast<std::uint32_t*>(tile + levels_at(type, strip, word / 4, lane))[word % 4] = levels;
  }

  // The four lanes that share two rows take one record each.
  const int record = lane % 4;
  const GroupFields fields = source.layout.fields;
  if (record >= source.layout.records) return;
  std::uint8_t* const to = tile + (records_at(type) + (record * record_bytes(type, fields)));
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + element_row(lane, 2 * half);
    const int entry = record_entry(strip, lane) + half;
    const LevelGrid grid = grid_at(row, first_column + (record * kTileColumns / source.layout.records));
    const StoredScale scale(grid.scale, row < matrix.rows ? source.references[row] : 0, source.dtype);
    reinterpret_cast<std::uint16_t*>(to)[entry] = scale.high;
    if (fields >= GroupFields::kZeroPoints && type != LevelType::kFp8) {
      to[kZeroPointsAt + entry] = grid.zero_point << level_shift(type, row);
    }
    if (fields == GroupFields::kLowParts) reinterpret_cast<std::uint16_t*>(to + low_parts_at(type))[entry] = scale.low;
  }
}

}  // namespace halfweight::format
