#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/interface.h"
#include "checkpoint/tensor.h"

namespace halfweight {

/// A rectangle within a matrix.
struct Region {
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  std::int64_t first_column = 0;
  std::int64_t columns = 0;
};

/// Where weights come from: a checkpoint, a generator, or a block that is being pruned.
/// Reads are thread-safe and single-threaded. They refuse a non-finite value by tensor name.
class TensorSource : public Interface {
 public:
  /// Describes a tensor as the model sees it, however it is encoded. Refuses a missing tensor by name.
  [[nodiscard]] virtual const TensorInfo& info(const std::string& name) const = 0;
  /// Fills `out` with a region of a matrix, row-major, as `dtype`.
  void read_region(const std::string& name, const Region& region, DType dtype, Half* out) const;
  /// Fills `out` with whole rows, from `first_row` on, as `dtype`. A quantized matrix is dequantized.
  virtual void read_rows(const std::string& name, std::int64_t first_row, DType dtype, std::span<Half> out) const = 0;
  /// Returns the levels, scales and zero points of whole rows of a matrix whose `info` has a `quantization`.
  [[nodiscard]] virtual QuantizedRows read_quantized(const std::string& name, std::int64_t first_row,
                                                     std::int64_t rows) const;
  /// A whole one-dimensional tensor.
  [[nodiscard]] virtual std::vector<float> read_vector(const std::string& name) const = 0;
};

}  // namespace halfweight
