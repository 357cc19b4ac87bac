#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/tensor_source.h"

namespace halfweight::test {

/// Tensors held in memory as float32. Reads round them to the type asked for.
class MemoryTensors : public TensorSource {
 public:
  /// `values` is row-major.
  void set_matrix(const std::string& name, std::int64_t columns, std::vector<float> values) {
    const std::int64_t rows = std::ssize(values) / columns;
    set_tensor(name, {rows, columns}, std::move(values));
  }
  void set_tensor(const std::string& name, std::vector<std::int64_t> shape, std::vector<float> values) {
    tensors_[name] = {.info = {name, kStoredFloat32, std::move(shape)}, .values = std::move(values)};
  }

  [[nodiscard]] const std::vector<float>& values(const std::string& name) const { return tensors_.at(name).values; }
  [[nodiscard]] std::vector<float>& values(const std::string& name) { return tensors_.at(name).values; }

  [[nodiscard]] const TensorInfo& info(const std::string& name) const override { return tensors_.at(name).info; }
  void read_rows(const std::string& name, std::int64_t first_row, DType dtype, std::span<Half> out) const override {
    const Tensor& tensor = tensors_.at(name);
    std::ranges::transform(std::span(tensor.values).subspan(first_row * tensor.info.shape.back(), out.size()),
                           out.begin(), [dtype](float value) { return to_half(value, dtype); });
  }
  [[nodiscard]] std::vector<float> read_vector(const std::string& name) const override { return values(name); }

 private:
  struct Tensor {
    TensorInfo info;
    std::vector<float> values;
  };
  std::map<std::string, Tensor> tensors_;
};

}  // namespace halfweight::test
