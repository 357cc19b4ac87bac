// The layout of matrices whose weights are levels with a scale, and perhaps a zero point, for each group of columns
// (format/quantized.h). Columns keep the checkpoint's stored order, and are padded to a multiple of `kChunkColumns`.
//
//   matrix   | the levels of each panel | zero points, if there are any | scales |
//   8 bits   A column of a panel is a byte for each row: an e4m3 value, or an int8 level less 128.
//   4 bits   Eight columns are a 32-bit word for each row. Byte i of a word has column i in its low half and column
//            i + 4 in its high half, so that one AND gives the four consecutive columns that a dot product takes.
//
// Zero points and scales are both [panel][group][row]. Zero points are bytes, and those of int8 are less 128 too.
#pragma once

#include <cstdint>

#include "backend/cpu/layout.h"
#include "format/quantized.h"

namespace halfweight::cpu {

/// Every group starts at a multiple of this many columns.
inline constexpr std::int64_t kChunkColumns = format::kGroupMultiple;
/// The columns whose 4-bit levels share a word.
inline constexpr std::int64_t kWordColumns = 8;

/// See `GroupsView::scale_type`.
constexpr std::int64_t halves_per_scale(DType type) { return type == DType::kAuto ? 2 : 1; }

/// Walks the groups of one panel.
class PanelGroups {
 public:
  PanelGroups() = default;
  PanelGroups(const MatrixView& matrix, std::int64_t panel)
      : size_(matrix.groups.size), end_(size_), scale_type_(matrix.groups.scale_type) {
    const std::int64_t first = panel * matrix.groups.count * kPanelRows;
    scales_ = matrix.values + matrix.groups.scales_at + (first * halves_per_scale(scale_type_));
    if (matrix.groups.has_zero_points)
      zero_points_ = reinterpret_cast<const std::int8_t*>(matrix.values + matrix.groups.zero_points_at) + first;
  }

  /// See `GroupsView::scale_type`.
  [[nodiscard]] DType scale_type() const { return scale_type_; }
  /// The current group's scale for each row.
  [[nodiscard]] const Half* scales() const { return scales_; }
  /// The current group's zero point for each row, or null if the matrix has none.
  [[nodiscard]] const std::int8_t* zero_points() const { return zero_points_; }

  /// Moves to the group of a column, which is the current group or the next. Returns whether it is the next.
  bool advance_to(std::int64_t column) {
    constexpr std::int64_t kPrefetchedGroups = 16;
    if (column < end_) return false;
    end_ += size_;
    scales_ += kPanelRows * halves_per_scale(scale_type_);
    __builtin_prefetch(scales_ + (kPrefetchedGroups * kPanelRows * halves_per_scale(scale_type_)));
    if (zero_points_ != nullptr) {
      zero_points_ += kPanelRows;
      __builtin_prefetch(zero_points_ + (kPrefetchedGroups * kPanelRows));
    }
    return true;
  }

 private:
  std::int64_t size_ = 0;
  std::int64_t end_ = 0;
  DType scale_type_ = DType::kAuto;
  const Half* scales_ = nullptr;
  const std::int8_t* zero_points_ = nullptr;
};

/// The sizes of a grouped matrix's parts, in 16-bit units.
struct GroupedSizes {
  GroupedSizes(const format::Quantization& quantization, std::int64_t rows, std::int64_t columns);

  /// The levels of one panel.
  std::int64_t panel = 0;
  /// The number of scales, and the offsets of the zero points and of the scales.
  std::int64_t scale_count = 0;
  std::int64_t zero_points_at = 0;
  std::int64_t scales_at = 0;
};

/// Packs up to `kPanelRows` of `rows`, from `first_row` on, as a panel of `matrix`, whose memory is `values`. That must
/// start as zeros. The scales are written as float32.
void pack_grouped_panel(const format::QuantizedView& rows, int first_row, const MatrixView& matrix, std::int64_t panel,
                        Half* values);

/// Rewrites `count` float32 scales in place in a 16-bit type, if one holds them all exactly. Returns their type.
DType narrow_scales(Half* scales, std::int64_t count);

/// Dequantizes one row, with its columns in the model's order.
void read_grouped_row(const MatrixView& matrix, std::int64_t row, float* out);

}  // namespace halfweight::cpu
