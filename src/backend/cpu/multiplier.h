#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/norm.h"
#include "base/memory.h"

namespace halfweight::cpu {

/// Whether a GEMM replaces its output or is added to it.
enum class Write : std::uint8_t { kSet, kAdd };

/// Consecutive tokens of a grouped GEMM's input, and what they are multiplied by.
struct GemmGroup {
  const MatrixView* matrix = nullptr;
  /// It may be empty.
  std::span<const float> bias;
  std::int64_t first_token = 0;
  std::int64_t tokens = 0;
};

/// Runs GEMMs on all threads. It holds the input in blocks of `kDepth` columns, so that kernels read it in order.
class Multiplier {
 public:
  Multiplier(const Kernels& kernels, std::int64_t max_tokens, std::int64_t max_columns);

  /// Takes norm(x) as the input; x is row-major.
  void set_input(const float* x, std::int64_t tokens, std::int64_t columns, const Normalizer& norm = {});
  /// Takes the given rows of x as the input.
  void gather_input(const float* x, std::span<const int> rows, std::int64_t columns);
  /// Rounds each token's input as format/fp8_activations.h says.
  void round_input_to_fp8();
  /// Column c of token t is at [c / kDepth * tokens * kDepth + t * kDepth + c % kDepth].
  [[nodiscard]] const float* input() const { return input_.data(); }
  /// y = input W^T + bias, row-major. `bias` may be empty.
  void multiply(const MatrixView& matrix, std::span<const float> bias, float* y, Write write);
  /// The same, with a matrix for each group of tokens. The matrices must have the same shape, and if they are
  /// quantized, the same quantization. No group may be empty.
  void multiply(std::span<const GemmGroup> groups, float* y, Write write);

 private:
  /// Where a column of a token lies in `input_`.
  [[nodiscard]] std::int64_t at(std::int64_t token, std::uint64_t column) const {
    return static_cast<std::int64_t>((((column / kDepth * tokens_) + token) * kDepth) + (column % kDepth));
  }
  void set_row(std::int64_t token, const float* row, const Normalizer& norm);
  /// Writes the input to `arranged_` as a matrix needs it: in its column order, and as digits for 4-bit levels.
  void arrange_input(const MatrixView& matrix);

  const Kernels* kernels_;
  Buffer<float> input_;
  /// As large as `input_`. It takes memory only once a matrix needs it.
  Buffer<float> arranged_;
  std::int64_t tokens_ = 0;
  std::int64_t columns_ = 0;
  /// For each group of the current GEMM, the number of tasks that it and the groups before it have.
  std::vector<std::int64_t> task_ends_;
};

}  // namespace halfweight::cpu
