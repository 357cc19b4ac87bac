// A model's tensors as a quantized checkpoint would give them.
#pragma once

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

#include "model/plan.h"
#include "support/memory_tensors.h"

namespace halfweight::test {

class QuantizedTensors : public TensorSource {
 public:
  struct Kind {
    Quantization quantization;
    /// The scales are values that no 16-bit type holds.
    bool has_wide_scales = false;
    bool has_column_order = false;
  };

  /// Quantizes the matrices of the plan's blocks with each of `kinds` in turn. `plain` gets their dequantized weights.
  QuantizedTensors(Plan plan, MemoryTensors& plain, std::span<const Kind> kinds)
      : plan_(std::move(plan)), plain_(plain) {
    for (unsigned turn = 0; const PlannedMatrix& matrix : plan_.matrices) {
      if (!matrix.in_block) continue;
      Kind kind = kinds[turn++ % kinds.size()];
      std::vector<std::int32_t>& order = kind.quantization.column_order;
      order.resize(kind.has_column_order ? matrix.columns : 0);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::shuffle(order, std::mt19937(turn));
      for (const MatrixPart& part : matrix.parts) quantize_part(part.weight, kind, matrix.columns, plain);
    }
    std::vector<std::string> notices;
    assign_quantization(plan_, *this, notices);
  }

  [[nodiscard]] const Plan& plan() const { return plan_; }

  [[nodiscard]] const TensorInfo& info(const std::string& name) const override {
    return tensors_.contains(name) ? tensors_.at(name).info : plain_.info(name);
  }
  void read_rows(const std::string& name, std::int64_t first_row, DType dtype, std::span<Half> out) const override {
    plain_.read_rows(name, first_row, dtype, out);
  }
  [[nodiscard]] std::vector<float> read_vector(const std::string& name) const override {
    return plain_.read_vector(name);
  }
  [[nodiscard]] QuantizedRows read_quantized(const std::string& name, std::int64_t first_row,
                                             std::int64_t rows) const override {
    const Tensor& tensor = tensors_.at(name);
    const auto slice = [&](const auto& values) {
      const std::int64_t width = std::ssize(values) / tensor.info.shape[0];
      return std::vector(values.begin() + (first_row * width), values.begin() + ((first_row + rows) * width));
    };
    return {slice(tensor.rows.levels), slice(tensor.rows.scales), slice(tensor.rows.zero_points)};
  }

 private:
  struct Tensor {
    TensorInfo info;
    QuantizedRows rows;
  };

  /// The weights are random, so they are taken to be in the stored order already.
  void quantize_part(const std::string& name, const Kind& kind, int columns, MemoryTensors& plain) {
    std::vector<Half> weights(plain.values(name).size());
    plain.read_rows(name, 0, plan_.dtype, weights);
    Tensor tensor{plain.info(name), quantize(kind.quantization, weights, columns, plan_.dtype)};
    tensor.info.quantization = kind.quantization;
    for (float& scale : tensor.rows.scales) scale *= kind.has_wide_scales ? 1.0371F : 1;
    plain.values(name) = dequantize(kind.quantization, tensor.rows, columns);
    tensors_[name] = std::move(tensor);
  }

  Plan plan_;
  const MemoryTensors& plain_;
  std::map<std::string, Tensor> tensors_;
};

}  // namespace halfweight::test
