// How the CPU holds a matrix. Rows are grouped into panels, the last one padded with zeros, and a panel is stored
// column by column, so that one input channel meets `kPanelRows` weights and no sum crosses vector lanes.
//   dense    every weight of the column, lowest row first;
//   bitmap   a 32-bit mask of the column's non-zeros, lowest row in the lowest bit, and apart from it their values.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/half.h"
#include "halfweight/options.h"

namespace halfweight::cpu {

inline constexpr std::int64_t kPanelRows = 32;

enum class Layout : std::uint8_t { kDense, kBitmap };

/// A packed matrix. `kPanelRows` values past its last one are readable.
struct MatrixView {
  Layout layout = Layout::kDense;
  DType dtype = DType::kBFloat16;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  const Half* values = nullptr;
  /// Where each panel starts in `values`.
  const std::int64_t* offsets = nullptr;
  /// Of a bitmap: [panel][column].
  const std::uint32_t* masks = nullptr;
};

/// "dense16" or "bitmap16".
std::string_view layout_name(Layout layout);

/// `Format::kAuto` takes the bitmap when at least a quarter of the weights are zero.
Layout choose_layout(std::int64_t rows, std::int64_t columns, std::int64_t nonzeros, Format format);

/// The memory that a matrix occupies in the layout that `format` gives it.
std::int64_t packed_bytes(std::int64_t rows, std::int64_t columns, std::int64_t nonzeros, Format format);

}  // namespace halfweight::cpu
