#pragma once

#include <cstdint>
#include <span>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/norm.h"
#include "base/memory.h"

namespace halfweight::cpu {

/// Whether a GEMM replaces its output or is added to it.
enum class Write : std::uint8_t { kSet, kAdd };

/// Runs GEMMs on all threads. It holds the input in blocks of `kDepth` columns, so that kernels read it in order.
class Multiplier {
 public:
  Multiplier(const Kernels& kernels, std::int64_t max_tokens, std::int64_t max_columns);

  /// Takes norm(x) as the input; x is row-major.
  void set_input(const float* x, std::int64_t tokens, std::int64_t columns, const Normalizer& norm = {});
  /// Column c of token t is at [c / kDepth * tokens * kDepth + t * kDepth + c % kDepth].
  [[nodiscard]] const float* input() const { return input_.data(); }
  /// y = input W^T + bias, row-major. `bias` may be empty.
  void multiply(const MatrixView& matrix, std::span<const float> bias, float* y, Write write);

 private:
  /// Writes the input to `arranged_` as a matrix needs it: in its column order, and as digits for 4-bit levels.
  void arrange_input(const MatrixView& matrix);

  const Kernels* kernels_;
  Buffer<float> input_;
  /// As large as `input_`. It takes memory only once a matrix needs it.
  Buffer<float> arranged_;
  std::int64_t tokens_ = 0;
};

}  // namespace halfweight::cpu
