#pragma once

#include <cstddef>
#include <cstdint>

namespace halfweight {

/// Where a matrix lies in memory. The strides count elements.
template <typename Byte>
struct Strided {
  Byte* first = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 1;
};

/// Copies a matrix of elements of 2 or 4 bytes, on all threads. Either side may be transposed, or skip rows.
void copy_strided(Strided<const std::byte> from, Strided<std::byte> to, std::int64_t rows, std::int64_t columns,
                  int element_bytes);

}  // namespace halfweight
