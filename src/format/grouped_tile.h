// The tiles of the grouped codecs (int4, int8, FP4 and FP8), and their encoder, which host and device share.
//
// All tiles of a matrix have one size. Strips, steps, lanes and elements are those of format/tile.h.
//
//   levels   [strip][load][lane] 16 bytes, which hold four steps of a 4-bit type or two of an 8-bit type
//   then a record for each group of the tile's columns, with as many of these fields as `GroupFields` says:
//     u16 [strip][row % 8][row / 8] scales; u8 zero points in the same order (integers only); u16 low parts of the
//     scales
//
// A 2:4 tile has levels only for the slots of format/three_layer.h, so each of its steps covers 32 columns:
//
//   levels [strip][word][lane] 8 bytes, which hold two steps; u32 [strip][word][lane] metadata; then the same records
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
#include "format/three_layer.h"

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
  /// `Mask::kDense` or `Mask::kTwoFour`.
  Mask mask = Mask::kDense;
};

/// Offsets within a record.
inline constexpr int kZeroPointsAt = 2 * kTileRows;
HALFWEIGHT_SHARED constexpr int low_parts_at(LevelType type) {
  return kZeroPointsAt + (is_float(type) ? 0 : kTileRows);
}
HALFWEIGHT_SHARED constexpr int record_bytes(LevelType type, GroupFields fields) {
  if (fields <= GroupFields::kScales) return fields == GroupFields::kNone ? 0 : kZeroPointsAt;
  return low_parts_at(type) + (fields == GroupFields::kLowParts ? 2 * kTileRows : 0);
}
/// The place of a lane's first row among a field's entries. Its second row has the next.
HALFWEIGHT_SHARED constexpr int record_entry(int strip, int lane) { return (strip * kStepSize) + (lane / 4 * 2); }

/// Offsets within a 2:4 tile.
HALFWEIGHT_SHARED constexpr int slot_levels_at(int strip, int word, int lane) {
  return ((((strip * kWords) + word) * kLanes) + lane) * 8;
}
HALFWEIGHT_SHARED constexpr int slot_metadata_at(int strip, int word, int lane) {
  return slot_levels_at(kStrips, 0, 0) + (slot_levels_at(strip, word, lane) / 2);
}

HALFWEIGHT_SHARED constexpr int records_at(LevelType type, Mask mask = Mask::kDense) {
  return mask == Mask::kTwoFour ? slot_metadata_at(kStrips, 0, 0) : kTileRows * kTileColumns * bits_of(type) / 8;
}
HALFWEIGHT_SHARED constexpr int grouped_tile_bytes(LevelType type, GroupLayout layout) {
  return records_at(type, layout.mask) + (layout.records * record_bytes(type, layout.fields));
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
/// subnormal or the low bits of the float16 1024, and a float keeps its exponent field, which has a smaller bias.
HALFWEIGHT_SHARED constexpr int level_unit(LevelType type, DType dtype, int row) {
  if (is_float(type)) return float_format(type).bias() - float_format(dtype).bias();
  return (dtype == DType::kBFloat16 ? -133 : 0) + level_shift(type, row);
}

/// The exponent of a row's largest stored scale. It is as high as it can be without a decoded weight overflowing.
HALFWEIGHT_SHARED constexpr int top_exponent(LevelType type, DType dtype) {
  if (dtype == DType::kBFloat16) return 126;
  return type == LevelType::kFp4 ? 14 : 6;
}
HALFWEIGHT_SHARED constexpr float top_scale(LevelType type, DType dtype) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(127 + top_exponent(type, dtype)) << 23U);
}

/// What a group's record holds of its scale. `reference` is the scale that becomes `top_scale`.
struct StoredScale {
  std::uint16_t high = 0;
  std::uint16_t low = 0;

  HALFWEIGHT_SHARED StoredScale(float scale, float reference, LevelType type, DType dtype) {
    const float exact = reference == 0 ? 0 : scale / reference * top_scale(type, dtype);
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

namespace encoding {

/// Writes one lane's part of a strip. `index` counts the matrix's strips, tile by tile.
class GroupedLane {
 public:
  HALFWEIGHT_SHARED GroupedLane(const GroupedSource& source, int index, int lane, std::uint8_t* tiles)
      : source_(source),
        matrix_(source.matrix),
        strip_(index % kStrips),
        lane_(lane),
        first_row_((index / kStrips / ceil_div(matrix_.columns, kTileColumns) * kTileRows) + (strip_ * kStepSize)),
        first_column_(index / kStrips % ceil_div(matrix_.columns, kTileColumns) * kTileColumns),
        tile_(tiles + (static_cast<std::size_t>(index / kStrips) * grouped_tile_bytes(matrix_.type, source.layout))) {}

  HALFWEIGHT_SHARED void write_dense_levels() const {
    const int per_half = levels_per_half(matrix_.type);
    for (int word = 0; word < kSteps * 4 / per_half; ++word) {
      std::uint32_t levels = 0;
      for (int i = 0; i < 2 * per_half; ++i) {
        const int pair = (word * per_half) + (i / 2);
        const int element = (pair % 4 * 2) + (i % 2);
        const int column = (pair / 4 * kStepSize) + element_column(lane_, element);
        levels |= level(element_row(lane_, element), column) << level_bit(i);
      }
      at<std::uint32_t>(levels_at(matrix_.type, strip_, word / 4, lane_))[word % 4] = levels;
    }
  }

  HALFWEIGHT_SHARED void write_slots() const {
    for (int step = 0; step < kStepsPerWord; ++step) {
      std::uint32_t levels = 0;
      for (int element = 0; element < kElements; ++element) {
        const int row = slot_row(lane_, element);
        const int first = group_column(lane_, (step * kElements) + element);
        const auto position = static_cast<int>((metadata(row, first) >> (element % 2 * 2)) % 4);
        levels |= level(row, first + position) << level_bit(element);
      }
      at<std::uint32_t>(slot_levels_at(strip_, step / 2, lane_))[step % 2] = levels;
    }
    // These are the rows and the 16 columns of each word for which `metadata_lane` names this lane.
    for (int word = 0; word < kWords; ++word) {
      std::uint32_t nibbles = 0;
      for (int i = 0; i < 8; ++i) {
        const int row = (lane_ / 4) + (i / 4 * 8);
        const int first = (((word * kStepsPerWord) + (lane_ % 4)) * kStepSize) + (i % 4 * kGroupSize);
        nibbles |= metadata(row, first) << metadata_bit(row, first);
      }
      *at<std::uint32_t>(slot_metadata_at(strip_, word, lane_)) = nibbles;
    }
  }

  /// The four lanes that share two rows take one record each.
  HALFWEIGHT_SHARED void write_record() const {
    const LevelType type = matrix_.type;
    const auto [fields, records, mask] = source_.layout;
    const int record = lane_ % 4;
    if (record >= records) return;
    const int start = records_at(type, mask) + (record * record_bytes(type, fields));
    for (int half = 0; half < 2; ++half) {
      const int row = element_row(lane_, 2 * half);
      const int entry = record_entry(strip_, lane_) + half;
      const LevelGrid own = grid(row, record * kTileColumns / records);
      const float reference = first_row_ + row < matrix_.rows ? source_.references[first_row_ + row] : 0;
      const StoredScale scale(own.scale, reference, type, source_.dtype);
      at<std::uint16_t>(start)[entry] = scale.high;
      if (fields >= GroupFields::kZeroPoints && !is_float(type)) {
        at<std::uint8_t>(start + kZeroPointsAt)[entry] = own.zero_point << level_shift(type, row);
      }
      if (fields == GroupFields::kLowParts) at<std::uint16_t>(start + low_parts_at(type))[entry] = scale.low;
    }
  }

 private:
  template <typename T>
  [[nodiscard]] HALFWEIGHT_SHARED T* at(int offset) const {
    return reinterpret_cast<T*>(tile_ + offset);
  }
  /// Where the `nth` level of a 32-bit word starts.
  [[nodiscard]] HALFWEIGHT_SHARED int level_bit(int nth) const {
    return (nth / 2 * bits_of(matrix_.type)) + (nth % 2 * 16);
  }

  // These take a row of the strip and a column of the tile. Padding decodes to zero.

  [[nodiscard]] HALFWEIGHT_SHARED bool is_inside(int row, int column) const {
    return first_row_ + row < matrix_.rows && first_column_ + column < matrix_.columns;
  }
  [[nodiscard]] HALFWEIGHT_SHARED LevelGrid grid(int row, int column) const {
    if (first_row_ + row >= matrix_.rows) return {};
    return matrix_.grid(first_row_ + row,
                        std::min(first_column_ + column, matrix_.columns - 1) / matrix_.group_columns);
  }
  [[nodiscard]] HALFWEIGHT_SHARED std::uint32_t level(int row, int column) const {
    return is_inside(row, column) ? matrix_.level(first_row_ + row, first_column_ + column)
                                  : grid(row, column).zero_point;
  }
  /// The positions of the two slots of the four columns from `first` on. Zeros fill the slots that non-zeros leave.
  [[nodiscard]] HALFWEIGHT_SHARED std::uint32_t metadata(int row, int first) const {
    unsigned mask = is_inside(row, first) ? matrix_.nonzeros_of_four(first_row_ + row, first_column_ + first) : 0;
    while ((mask & (mask - 1)) == 0) mask |= mask + 1;
    return metadata_of_lowest(mask);
  }

  const GroupedSource& source_;
  const QuantizedView& matrix_;
  int strip_;
  int lane_;
  int first_row_;
  int first_column_;
  std::uint8_t* tile_;
};

}  // namespace encoding

/// Writes one lane's part of a strip. `index` counts the matrix's strips, tile by tile. All calls may run at once.
HALFWEIGHT_SHARED inline void encode_grouped_lane(const GroupedSource& source, int index, int lane,
                                                  std::uint8_t* tiles) {
  const encoding::GroupedLane encoder(source, index, lane, tiles);
  source.layout.mask == Mask::kTwoFour ? encoder.write_slots() : encoder.write_dense_levels();
  encoder.write_record();
}

}  // namespace halfweight::format
