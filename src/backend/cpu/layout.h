// How the CPU lays out each codec. Rows are grouped into panels, the last one padded, and a panel is stored column by
// column, so that one input channel meets `kPanelRows` weights and no sum crosses vector lanes.
//   dense    every weight of the column, lowest row first;
//   bitmap   a 32-bit mask of the column's non-zeros, lowest row in the lowest bit, and apart from it their values.
// Their values have 16 bits, or are 8-bit levels (format/int8.h) with a scale for each row. Dense bfloat16 values
// can have 12 bits (planes.h).
// Levels with a scale for each group of columns are described in groups.h.
// The three-layer and 2:4 codecs keep the GPU's tiles (format/three_layer.h); each has 128 columns of two panels.
#pragma once

#include <cstdint>
#include <numeric>

#include "base/half.h"
#include "base/storage.h"
#include "format/quantized.h"

namespace halfweight::cpu {

using format::Codec;
using format::Mask;
using format::ValueCode;

inline constexpr std::int64_t kPanelRows = 32;

/// Where a matrix's group scales and zero points lie (groups.h).
struct GroupsView {
  /// The columns in a group, and the groups in a row. A matrix without groups has 0 for both.
  std::int64_t size = 0;
  std::int64_t count = 0;
  bool has_zero_points = false;
  /// A 16-bit type if it holds every scale exactly, or else `DType::kAuto` for float32.
  DType scale_type = DType::kAuto;
  /// Offsets into `MatrixView::values`.
  std::int64_t zero_points_at = 0;
  std::int64_t scales_at = 0;
  /// Stored column i multiplies input `column_order[i]`. Null is the natural order.
  const std::int32_t* column_order = nullptr;

  /// The most columns, a divisor of `most`, that a row can be cut into with no piece in two groups.
  [[nodiscard]] std::int64_t columns_within_group(std::int64_t most) const {
    return count == 1 ? most : std::gcd(size, most);
  }
};

/// A packed matrix. Kernels may read `kPanelRows` values past its last one, and as many before a bitmap's first.
struct MatrixView {
  Codec codec;
  DType dtype = DType::kBFloat16;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  /// The packed panels or tiles, counted in 16-bit units whatever the size of their values.
  const Half* values = nullptr;
  /// Where each panel, or each tile, starts in `values`.
  const std::int64_t* offsets = nullptr;
  /// A bitmap's masks, as [panel][column].
  const std::uint32_t* masks = nullptr;
  /// With 8-bit levels, a scale for each row of the panels.
  const float* scales = nullptr;
  /// For the 12-bit code: whether any panel has a code for zeros, which decoding must then look for (see planes.h).
  bool codes_zeros = false;
  GroupsView groups;

  template <typename Value>
  [[nodiscard]] const Value* panel_values(std::int64_t panel) const {
    return reinterpret_cast<const Value*>(values + offsets[panel]);
  }

  /// Some of the rows as a matrix of their own. `first` must be a multiple of `format::kTileRows`.
  [[nodiscard]] MatrixView slice(std::int64_t first, std::int64_t count) const;
};

/// `Format::kAuto` takes the smaller of `bitmap16` and `dense12` for bfloat16 values. For float16 it takes the bitmap
/// when at least a quarter of the weights are zero, and for int8 a third. So zeros never make a matrix larger.
/// `Format::kThreeLayer` leaves an unpruned matrix dense, and gives any other `three-layer`, which packing may find to
/// be `two-four`. `Format::kDense` gives `dense12` only to a matrix with hardly a zero. Packing replaces `dense12` with
/// `dense16` if it finds too many escapes.
Codec choose_codec(std::int64_t rows, std::int64_t columns, std::int64_t nonzeros, DType dtype, Storage storage);

std::int64_t tile_count(std::int64_t rows, std::int64_t columns);

/// The memory that a matrix occupies in the codec that `storage` gives it. For three-layer tiles, whose size
/// depends on the mask, and for `dense12`, this is an estimate.
std::int64_t packed_bytes(std::int64_t rows, std::int64_t columns, std::int64_t nonzeros, DType dtype, Storage storage);
/// The same for a matrix that is quantized already. The size of its scales is an estimate.
std::int64_t packed_bytes(std::int64_t rows, std::int64_t columns, std::int64_t nonzeros, DType dtype, Format format,
                          const format::Quantization& quantization);

/// What decides the codec of a checkpoint's int8 levels with row scales: they are held as if rounded at load.
Storage storage_of_int8(Format format);

}  // namespace halfweight::cpu
