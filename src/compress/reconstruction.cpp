#include "compress/reconstruction.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/memory.h"
#include "base/parallel.h"

namespace halfweight {
namespace {

// Writes a row in the matrix's type, with no weight rounded to zero or to infinity.
void store_row(std::span<float> values, StoredMatrix& matrix, std::int64_t row) {
  if (matrix.info.type == kStoredFloat32) {
    std::ranges::copy(std::as_bytes(values), matrix.row(row).begin());
    return;
  }
  const DType dtype = native_dtype(matrix.info.type);
  const float least = to_float(1, dtype);
  const float most = to_float(to_half(std::numeric_limits<float>::infinity(), dtype) - 1, dtype);
  for (float& value : values) {
    const float size = std::abs(value);
    value = std::copysign(std::min(std::max(size, least * static_cast<float>(size > 0)), most), value);
  }
  std::vector<Half> narrow(values.size());
  convert({.name = matrix.info.name, .type = kStoredFloat32}, std::as_bytes(values), dtype, narrow);
  std::ranges::copy(std::as_bytes(std::span(narrow)), matrix.row(row).begin());
}

}  // namespace

Factorized damp_and_factorize(pruning::Hessian& hessian, Damping damping) {
  const std::vector<double> squares = hessian.squares();
  // Scaling the Hessian changes no result, and a mean diagonal of 1 keeps all that follows within fp32's range.
  const double mean = std::reduce(squares.begin(), squares.end()) / static_cast<double>(squares.size());
  const double scale = 1 / std::max<double>(mean, std::numeric_limits<float>::min());
  Factorized result{
      .hessian = &hessian, .diagonal = std::vector<float>(squares.size()), .scale = static_cast<float>(scale)};
  const auto attempt = [&](double of_mean, double coupling) {
    std::ranges::transform(squares, result.diagonal.begin(), [&](double sum) {
      const double entry = sum > 0 ? (sum * scale * (1 + damping.of_entry)) + of_mean : 0;
      return std::max(static_cast<float>(entry), kDeadDiagonal);
    });
    return hessian.factorize(static_cast<float>(coupling * scale), result.diagonal);
  };
  for (const double of_mean : {damping.of_mean, 0.1, 1.0}) {
    if (attempt(of_mean, 1)) return result;
    result.overdamped = true;
  }
  // The diagonal alone is positive definite. With it, no weight compensates for the error of another.
  if (!attempt(damping.of_mean, 0)) throw Error("a diagonal Hessian cannot be factorized; try another --device");
  return result;
}

std::int64_t update_weights(StoredMatrix& matrix, const std::function<void(std::span<float>)>& solve) {
  const std::int64_t count = matrix.info.elements();
  pruning::require_solver_memory(count);
  Buffer<float> buffer(count, Paging::kHuge);
  const std::span<float> weights(buffer.data(), count);
  const auto row_of = [&](std::int64_t row) { return weights.subspan(row * matrix.columns(), matrix.columns()); };
  parallel_for(matrix.rows(), [&](std::int64_t row) { convert(matrix.info, matrix.row(row), row_of(row)); });

  solve(weights);

  std::atomic<std::int64_t> zeros = 0;
  parallel_for(matrix.rows(), [&](std::int64_t row) {
    zeros += std::ranges::count(row_of(row), 0.0F);
    store_row(row_of(row), matrix, row);
  });
  return zeros;
}

}  // namespace halfweight
