#include "checkpoint/strided_copy.h"

#include <algorithm>
#include <cstring>

#include "base/parallel.h"
#include "base/portable.h"

namespace halfweight {
namespace {

// A transposition takes this many rows together, so that it uses whole cache lines on both sides.
constexpr std::int64_t kRowsPerBand = 32;

// With a constant size, each element is one load and one store.
template <int Bytes>
void copy_band(Strided<const std::byte> from, Strided<std::byte> to, std::int64_t first, std::int64_t end,
               std::int64_t columns) {
  const auto copy = [=](std::int64_t row, std::int64_t column, std::size_t bytes) {
    std::memcpy(to.first + (((row * to.row_stride) + (column * to.column_stride)) * Bytes),
                from.first + (((row * from.row_stride) + (column * from.column_stride)) * Bytes), bytes);
  };
  if (from.column_stride == 1 && to.column_stride == 1) {
    for (std::int64_t row = first; row < end; ++row) copy(row, 0, columns * Bytes);
    return;
  }
  for (std::int64_t column = 0; column < columns; ++column) {
    for (std::int64_t row = first; row < end; ++row) copy(row, column, Bytes);
  }
}

}  // namespace

void copy_strided(Strided<const std::byte> from, Strided<std::byte> to, std::int64_t rows, std::int64_t columns,
                  int element_bytes) {
  const auto copy = element_bytes == 2 ? copy_band<2> : copy_band<4>;
  parallel_for(ceil_div(rows, kRowsPerBand), [&](std::int64_t band) {
    copy(from, to, band * kRowsPerBand, std::min(rows, (band + 1) * kRowsPerBand), columns);
  });
}

}  // namespace halfweight
