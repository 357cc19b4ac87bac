// Eigen uses threads only in its GEMM, so the factorization and the inverse are cut into panels, which threads share.
#include "backend/cpu/pruning/algebra.h"

#include <Eigen/Cholesky>
#include <algorithm>

#include "base/parallel.h"
#include "base/portable.h"

namespace halfweight::cpu {
namespace {

using Stride = Eigen::OuterStride<>;
using Input = Eigen::Map<const Eigen::MatrixXf, Eigen::Unaligned, Stride>;
using Output = Eigen::Map<Eigen::MatrixXf, Eigen::Unaligned, Stride>;

constexpr std::int64_t kPanel = 128;

Input map(const DenseView& view) { return {view.data, view.rows, view.columns, Stride(view.stride)}; }

/// Calls `body(first, count)` for each panel from `begin` to `end`, on all threads.
void for_each_panel(std::int64_t begin, std::int64_t end, const auto& body) {
  parallel_for(ceil_div(end - begin, kPanel), [&](std::int64_t i) {
    const std::int64_t first = begin + (i * kPanel);
    body(first, std::min(kPanel, end - first));
  });
}

void add_outer_product(float factor, const DenseView& a, const DenseView& b, float* out, std::int64_t out_stride) {
  Output(out, a.rows, b.rows, Stride(out_stride)).noalias() += factor * map(a) * map(b).transpose();
}

}  // namespace

void add_outer_product(const DenseView& a, const DenseView& b, float* out, std::int64_t out_stride) {
  add_outer_product(1, a, b, out, out_stride);
}

void subtract_product(const DenseView& a, const DenseView& b, float* out, std::int64_t out_stride) {
  Output(out, a.rows, b.columns, Stride(out_stride)).noalias() -= map(a) * map(b);
}

bool cholesky(float* matrix, std::int64_t size) {
  const auto at = [&](std::int64_t row, std::int64_t column) { return matrix + (column * size) + row; };
  for (std::int64_t first = 0; first < size; first += kPanel) {
    const std::int64_t width = std::min(kPanel, size - first);
    Output corner(at(first, first), width, width, Stride(size));
    if (Eigen::LLT<Eigen::Ref<Eigen::MatrixXf>>(corner).info() != Eigen::Success) return false;
    for_each_panel(first + width, size, [&](std::int64_t row, std::int64_t rows) {
      Output below(at(row, first), rows, width, Stride(size));
      corner.transpose().triangularView<Eigen::Upper>().solveInPlace<Eigen::OnTheRight>(below);
    });
    for_each_panel(first + width, size, [&](std::int64_t column, std::int64_t columns) {
      const float* below = at(column, first);
      add_outer_product(-1, {below, size - column, width, size}, {below, columns, width, size}, at(column, column),
                        size);
    });
  }
  return true;
}

void invert_transposed(const float* lower, std::int64_t size, float* out) {
  for_each_panel(0, size, [&](std::int64_t first, std::int64_t width) {
    float* const panel = out + (first * size);
    std::fill_n(panel, width * size, 0.0F);
    for (std::int64_t i = 0; i < width; ++i) panel[(i * size) + first + i] = 1;
    const std::int64_t end = first + width;  // The inverse is triangular, so the rows from here on stay zero.
    Output solved(panel, end, width, Stride(size));
    map({lower, end, end, size}).transpose().triangularView<Eigen::Upper>().solveInPlace(solved);
  });
}

void add_square(const float* lower, std::int64_t size, float* out) {
  Output whole(out, size, size, Stride(size));
  for_each_panel(0, size, [&](std::int64_t first, std::int64_t width) {
    const std::int64_t end = first + width;  // The panel's rows of L are zero from this column on.
    add_outer_product({lower + first, size - first, end, size}, {lower + first, width, end, size}, &whole(first, first),
                      size);
    whole.block(first, end, width, size - end) = whole.block(end, first, size - end, width).transpose();
  });
}

}  // namespace halfweight::cpu
