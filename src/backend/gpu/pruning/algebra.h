#pragma once

#include <cstdint>
#include <memory>

#include "backend/calibration.h"
#include "backend/gpu/runtime/context.h"

namespace halfweight::gpu {

/// out += alpha a b, for column-major floats. After any transposition, a is m x k and b is k x n.
struct FloatGemm {
  struct Operand {
    const float* values = nullptr;
    std::int64_t pitch = 0;
    bool transposed = false;
  };

  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  Operand a;
  Operand b;
  float* out = nullptr;
  std::int64_t out_pitch = 0;
  float alpha = 1;
  /// Whether the operands may be rounded to TF32, so that tensor cores can multiply them.
  bool allow_tf32 = false;
};

/// Pruning's dense algebra, on the vendor's libraries. Sums are in full fp32, and square matrices are column-major.
class Algebra : public Interface {
 public:
  /// Work is queued on `stream`, which must outlive this.
  explicit Algebra(cudaStream_t stream);
  ~Algebra() override;

  /// sums += X^T X, on the input's stream.
  void add_gram_matrix(const GpuTapInput& input, int columns, float* sums) const;
  /// Turns the lower triangle of a symmetric matrix into its Cholesky factor L, and waits for that. Returns false if
  /// the matrix is not positive definite.
  [[nodiscard]] bool cholesky(float* matrix, std::int64_t size) const;
  /// matrix = L^-T matrix.
  void solve_transposed(const float* lower, std::int64_t size, float* matrix) const;
  void multiply(const FloatGemm& gemm) const;

 private:
  /// Waits for a factorization. A pivot that fails leaves a NaN in all later ones, whether or not it is reported.
  [[nodiscard]] bool succeeded(const float* factor, std::int64_t size, const int* failed_at) const {
    const float last_pivot = download(factor + (size * size) - 1, 1, stream_).front();
    return download(failed_at, 1, stream_).front() == 0 && last_pivot > 0;
  }

  struct Handles;
  cudaStream_t stream_;
  std::unique_ptr<Handles> handles_;
};

}  // namespace halfweight::gpu
