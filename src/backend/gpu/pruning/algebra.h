#pragma once

#include <cstdint>
#include <memory>

#include "backend/gpu/runtime/cuda.h"
#include "backend/pruning_rules.h"
#include "backend/tap.h"

namespace halfweight::gpu {

/// SparseGPT's dense algebra, on the vendor's libraries. Sums are in full fp32, and square matrices are column-major.
class Algebra : public Interface {
 public:
  /// Work is queued on `stream`, which must outlive this.
  explicit Algebra(cudaStream_t stream);
  ~Algebra() override;

  /// sums += X^T X, on the input's stream.
  void add_products(const TapInput& input, int columns, float* sums) const;
  /// Turns the lower triangle of a symmetric matrix into its Cholesky factor L, and waits for that. Returns false if
  /// the matrix is not positive definite.
  [[nodiscard]] bool cholesky(float* matrix, std::int64_t size) const;
  /// matrix = L^-T matrix.
  void solve_transposed(const float* lower, std::int64_t size, float* matrix) const;
  /// Subtracts the band's errors times its rows of the factor from the updates of the later columns.
  void spread_errors(const pruning::Band& band) const;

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
