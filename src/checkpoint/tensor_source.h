#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/half.h"

namespace halfweight {

/// Where weights come from: a checkpoint, a generator, or a block that is being pruned.
/// Reads are thread-safe and single-threaded. They refuse a non-finite value by tensor name.
class TensorSource {
 public:
  TensorSource() = default;
  TensorSource(const TensorSource&) = delete;
  TensorSource(TensorSource&&) = delete;
  TensorSource& operator=(const TensorSource&) = delete;
  TensorSource& operator=(TensorSource&&) = delete;
  virtual ~TensorSource() = default;

  /// Fills `out` with whole rows of a matrix, from `first_row` on, as `dtype`.
  virtual void read_rows(const std::string& name, std::int64_t first_row, DType dtype, std::span<Half> out) const = 0;
  /// A whole one-dimensional tensor.
  [[nodiscard]] virtual std::vector<float> read_vector(const std::string& name) const = 0;
};

}  // namespace halfweight
