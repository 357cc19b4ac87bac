#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "backend/cpu/kernels/kernels.h"
#include "model/plan.h"

namespace halfweight::cpu {

/// A loaded `Norm`; the identity if that has no weight.
class RmsNorm {
 public:
  RmsNorm() = default;
  RmsNorm(const Norm& norm, const TensorSource& tensors) : epsilon_(norm.epsilon) {
    if (!norm.weight.empty()) weight_ = tensors.read_vector(norm.weight);
  }

  [[nodiscard]] std::int64_t bytes() const { return std::ssize(weight_) * std::int64_t{sizeof(float)}; }

  /// The factor that `apply` needs for a row.
  [[nodiscard]] float scale(const Kernels& kernels, const float* row) const {
    if (weight_.empty()) return 1;
    const float squares = kernels.sum_of_squares(row, std::ssize(weight_));
    return 1 / std::sqrt((squares / static_cast<float>(weight_.size())) + epsilon_);
  }

  /// Normalizes `count` channels of `row`, from `first` on, into the start of `out`.
  void apply(const float* row, float scale, std::int64_t first, std::int64_t count, float* out) const {
    if (weight_.empty()) {
      std::memmove(out, row + first, count * sizeof(float));
    } else {
      for (std::int64_t i = 0; i < count; ++i) out[i] = row[first + i] * scale * weight_[first + i];
    }
  }

 private:
  std::vector<float> weight_;
  float epsilon_ = 0;
};

}  // namespace halfweight::cpu
