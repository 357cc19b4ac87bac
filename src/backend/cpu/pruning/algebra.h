// Dense fp32 algebra, on Eigen. Matrices are column-major, as in BLAS.
#pragma once

#include <cstdint>

namespace halfweight::cpu {

struct DenseView {
  const float* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t stride = 0;
};

/// out += a b^T, on one thread.
void add_outer_product(const DenseView& a, const DenseView& b, float* out, std::int64_t out_stride);
/// out -= a b, on one thread.
void subtract_product(const DenseView& a, const DenseView& b, float* out, std::int64_t out_stride);

/// Turns the lower triangle of a symmetric matrix into its Cholesky factor L, on all threads. Returns false if the
/// matrix is not positive definite.
bool cholesky(float* matrix, std::int64_t size);
/// out = L^-T, on all threads.
void invert_transposed(const float* lower, std::int64_t size, float* out);
/// out += L L^T, on all threads. `out` is symmetric, and `lower` has zeros above its diagonal.
void add_square(const float* lower, std::int64_t size, float* out);

}  // namespace halfweight::cpu
