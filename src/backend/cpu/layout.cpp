#include "backend/cpu/layout.h"

#include "base/portable.h"

namespace halfweight::cpu {

std::string_view layout_name(Layout layout) { return layout == Layout::kBitmap ? "bitmap16" : "dense16"; }

Layout choose_layout(std::int64_t rows, std::int64_t columns, std::int64_t nonzeros, Format format) {
  // With fewer zeros the bitmap saves under a fifth of the bytes, which does not pay for its decoding.
  const bool bitmap = format == Format::kAuto ? 4 * nonzeros <= 3 * rows * columns : format == Format::kBitmap;
  return bitmap ? Layout::kBitmap : Layout::kDense;
}

std::int64_t packed_bytes(std::int64_t rows, std::int64_t columns, std::int64_t nonzeros, Format format) {
  const std::int64_t panels = ceil_div(rows, kPanelRows);
  const bool bitmap = choose_layout(rows, columns, nonzeros, format) == Layout::kBitmap;
  const std::int64_t values = bitmap ? nonzeros : panels * columns * kPanelRows;
  const std::int64_t masks = bitmap ? panels * columns : 0;
  return static_cast<std::int64_t>((values * sizeof(Half)) + (masks * sizeof(std::uint32_t)) +
                                   (panels * sizeof(std::int64_t)));
}

}  // namespace halfweight::cpu
