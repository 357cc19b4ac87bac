#include "checkpoint/tensor_source.h"

#include <algorithm>
#include <stdexcept>

namespace halfweight {

void TensorSource::read_region(const std::string& name, const Region& region, DType dtype, Half* out) const {
  const std::int64_t width = info(name).shape.back();
  if (region.first_column + region.columns > width) throw std::logic_error("a read reaches past the rows of " + name);
  if (region.columns == width) return read_rows(name, region.first_row, dtype, std::span(out, region.rows * width));
  std::vector<Half> rows(region.rows * width);
  read_rows(name, region.first_row, dtype, rows);
  for (std::int64_t i = 0; i < region.rows; ++i) {
    out = std::copy_n(&rows[(i * width) + region.first_column], region.columns, out);
  }
}

QuantizedRows TensorSource::read_quantized(const std::string& name, std::int64_t /*first_row*/,
                                           std::int64_t /*rows*/) const {
  throw std::logic_error(name + " is not quantized");
}

}  // namespace halfweight
