#include "backend/cpu/panels.h"

#include <algorithm>
#include <bit>

#include "backend/cpu/groups.h"
#include "backend/cpu/planes.h"
#include "format/row_scale.h"

namespace halfweight::cpu {
namespace {

/// This many columns, one cache line of each row, are transposed together.
constexpr std::int64_t kStripColumns = 32;

/// Packs each weight as `convert(row, weight)`.
template <typename Value, typename Convert>
void pack_panel(const Half* rows, std::int64_t columns, Value* values, std::uint32_t* masks, const Convert& convert) {
  Value strip[kPanelRows][kStripColumns] = {};
  for (std::int64_t first = 0; first < columns; first += kStripColumns) {
    const std::int64_t width = std::min(kStripColumns, columns - first);
    std::uint32_t found[kStripColumns] = {};
    for (std::int64_t r = 0; r < kPanelRows; ++r) {
      Half weights[kStripColumns] = {};
      std::copy_n(rows + (r * columns) + first, width, weights);
      for (std::int64_t c = 0; c < kStripColumns; ++c) {
        strip[r][c] = convert(r, weights[c]);
        found[c] |= std::uint32_t{!format::is_zero(weights[c])} << r;
      }
    }
    for (std::int64_t c = 0; c < width; ++c) {
      if (masks == nullptr) {
        for (const auto& row : strip) *values++ = row[c];
      } else {
        masks[first + c] = found[c];
        for (std::uint32_t rest = found[c]; rest != 0; rest &= rest - 1) *values++ = strip[std::countr_zero(rest)][c];
      }
    }
  }
}

/// Reads each value as `widen(value)`.
template <typename Value, typename Widen>
void read_row(const MatrixView& view, std::int64_t row, float* out, const Widen& widen) {
  const std::int64_t panel = row / kPanelRows;
  const std::int64_t lane = row % kPanelRows;
  const auto* values = view.panel_values<Value>(panel);
  if (!is_bitmap(view.codec)) {
    for (std::int64_t c = 0; c < view.columns; ++c) out[c] = widen(values[(c * kPanelRows) + lane]);
    return;
  }
  const std::uint32_t bit = 1U << lane;
  for (std::int64_t c = 0; c < view.columns; ++c) {
    const std::uint32_t mask = view.masks[(panel * view.columns) + c];
    out[c] = (mask & bit) != 0 ? widen(values[std::popcount(mask & (bit - 1))]) : 0;
    values += std::popcount(mask);
  }
}

}  // namespace

void copy_panel(const Half* rows, std::int64_t columns, Half* values, std::uint32_t* masks) {
  pack_panel(rows, columns, values, masks, [](std::int64_t /*row*/, Half weight) { return weight; });
}

void quantize_panel(const Half* rows, std::int64_t columns, DType dtype, std::int8_t* levels, std::uint32_t* masks,
                    float* scales) {
  for (std::int64_t r = 0; r < kPanelRows; ++r) {
    Half largest = 0;
    for (const Half weight : std::span(rows + (r * columns), columns))
      largest = std::max(largest, format::magnitude_of(weight));
    scales[r] = format::int8_scale(largest, dtype);
  }
  pack_panel(rows, columns, levels, masks,
             [=](std::int64_t r, Half weight) { return format::quantize(weight, dtype, scales[r]); });
}

void copy_level_panel(const Half* rows, std::int64_t columns, std::int8_t* levels, std::uint32_t* masks) {
  pack_panel(rows, columns, levels, masks,
             [](std::int64_t /*row*/, Half level) { return static_cast<std::int8_t>(level); });
}

void read_panel_row(const MatrixView& matrix, std::int64_t row, float* out) {
  switch (matrix.codec.values) {
    case ValueCode::kBits16:
      return read_row<Half>(matrix, row, out, [&](Half value) { return to_float(value, matrix.dtype); });
    case ValueCode::kBits12:
      return read_planes_row(matrix, row, out);
    case ValueCode::kInt8:
      return read_row<std::int8_t>(matrix, row, out,
                                   [&](std::int8_t level) { return format::dequantize(level, matrix.scales[row]); });
    case ValueCode::kInt4:
    case ValueCode::kFp4:
    case ValueCode::kFp8:
    case ValueCode::kGroupedInt8:
      return read_grouped_row(matrix, row, out);
  }
}

}  // namespace halfweight::cpu
