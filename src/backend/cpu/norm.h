#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>
#include <vector>

#include "backend/cpu/kernels/kernels.h"
#include "model/plan.h"

namespace halfweight::cpu {

/// A `Norm` with its weights loaded. One without weights leaves values as they are.
class Normalizer {
 public:
  /// A row is normalized as (value - mean) * scale, and then multiplied by the weight.
  struct Moments {
    float mean = 0;
    float scale = 1;
  };

  Normalizer() = default;
  Normalizer(const Norm& norm, const TensorSource& tensors)
      : weight_(norm.read_weight(tensors)), epsilon_(norm.epsilon) {
    if (!norm.bias.empty()) bias_ = tensors.read_vector(norm.bias);
  }

  [[nodiscard]] std::int64_t bytes() const {
    return (std::ssize(weight_) + std::ssize(bias_)) * std::int64_t{sizeof(float)};
  }

  [[nodiscard]] Moments measure(const Kernels& kernels, const float* row) const {
    if (weight_.empty()) return {};
    const std::int64_t size = std::ssize(weight_);
    const auto scale = [&](float squares) { return 1 / std::sqrt((squares / static_cast<float>(size)) + epsilon_); };
    if (bias_.empty()) return {.scale = scale(kernels.sum_of_squares(row, size))};
    // The variance takes a second pass, since a mean far larger than the spread would cancel in one.
    const float mean = std::reduce(row, row + size) / static_cast<float>(size);
    const auto square = [mean](float value) { return (value - mean) * (value - mean); };
    return {.mean = mean, .scale = scale(std::transform_reduce(row, row + size, 0.0F, std::plus{}, square))};
  }

  /// Normalizes `count` channels of `row`, from `first` on, into the start of `out`.
  void apply(const float* row, Moments moments, std::int64_t first, std::int64_t count, float* out) const {
    if (weight_.empty()) {
      std::memmove(out, row + first, count * sizeof(float));
      return;
    }
    for (std::int64_t i = 0; i < count; ++i)
      out[i] = (row[first + i] - moments.mean) * moments.scale * weight_[first + i];
    if (bias_.empty()) return;
    for (std::int64_t i = 0; i < count; ++i) out[i] += bias_[first + i];
  }

  void apply_in_place(const Kernels& kernels, float* row) const {
    apply(row, measure(kernels, row), 0, std::ssize(weight_), row);
  }

 private:
  std::vector<float> weight_;
  std::vector<float> bias_;
  float epsilon_ = 0;
};

}  // namespace halfweight::cpu
