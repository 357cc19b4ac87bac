#include "prune/sparsegpt.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <vector>

#include "backend/cpu/memory.h"
#include "base/parallel.h"

namespace halfweight {
namespace {

// As shares of the mean diagonal. The first is the paper's.
constexpr std::array kDampings = {0.01, 0.1, 1.0};
// A channel that was never active is coupled to no other, so any diagonal will do. This one makes its weights go first.
constexpr float kDeadDiagonal = 1e-20F;

// Writes a row in the matrix's type, with no weight rounded to zero or to infinity.
void store_row(std::span<float> values, StoredMatrix& matrix, std::int64_t row) {
  if (matrix.info.type == kStoredFloat32) {
    std::ranges::copy(std::as_bytes(values), matrix.row(row).begin());
    return;
  }
  const DType dtype = matrix.info.type == kStoredFloat16 ? DType::kFloat16 : DType::kBFloat16;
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

void sweep_bands(pruning::Solver& solver, std::int64_t rows, int columns, Sparsity sparsity,
                 const std::function<void()>& tick) {
  const Pattern* pattern = std::get_if<Pattern>(&sparsity);
  // A pattern's groups are chosen as the sweep reaches them, so its bands only have to hold whole groups.
  const int width = pruning::kBandColumns - (pattern != nullptr ? pruning::kBandColumns % pattern->group : 0);
  for (int first = 0; first < columns; first += width) {
    const int end = std::min(first + width, columns);
    solver.move_to(first, end - first);
    if (pattern != nullptr) {
      solver.sweep({.kept = pattern->kept, .group = pattern->group});
    } else {
      // Rounded so that the bands add up to the matrix's share.
      const double share = std::get<double>(sparsity);
      const std::int64_t count =
          std::min(share_of(rows * end, share) - share_of(rows * first, share), rows * (end - first));
      const auto gather = [&](int bucket, std::int64_t size) { return solver.gather_bucket(bucket, size); };
      solver.sweep({.cut = find_cut(count, solver.count_buckets(), gather)});
    }
    tick();
  }
  solver.finish();
}

}  // namespace

bool damp_and_factorize(pruning::Hessian& hessian) {
  const std::vector<double> squares = hessian.squares();
  // Scaling the Hessian changes no result, and a mean diagonal of 1 keeps all that follows within fp32's range.
  const double mean = std::reduce(squares.begin(), squares.end()) / static_cast<double>(squares.size());
  const double scale = 1 / std::max<double>(mean, std::numeric_limits<float>::min());
  const auto attempt = [&](double damping, double coupling) {
    std::vector<float> diagonal(squares.size());
    std::ranges::transform(squares, diagonal.begin(), [&](double sum) {
      return sum > 0 ? static_cast<float>((sum * scale) + damping) : kDeadDiagonal;
    });
    return hessian.factorize(static_cast<float>(coupling * scale), diagonal);
  };
  for (const double damping : kDampings) {
    if (attempt(damping, 1)) return damping == kDampings.front();
  }
  // The diagonal alone is positive definite. With it, weights are chosen but not updated.
  if (!attempt(kDampings.front(), 0)) throw Error("SparseGPT cannot factorize a diagonal matrix; use --method wanda");
  return false;
}

std::int64_t prune_by_sparsegpt(StoredMatrix& matrix, pruning::Hessian& factorized, Sparsity sparsity,
                                const std::function<void()>& tick) {
  const std::int64_t count = matrix.info.elements();
  cpu::require_memory(count * std::int64_t{sizeof(float)}, "SparseGPT", "close other programs, or use --method wanda");
  cpu::Buffer<float> buffer(count, cpu::Paging::kHuge);
  const std::span<float> weights(buffer.data(), count);
  const auto row_of = [&](std::int64_t row) { return weights.subspan(row * matrix.columns(), matrix.columns()); };
  parallel_for(matrix.rows(), [&](std::int64_t row) { convert(matrix.info, matrix.row(row), row_of(row)); });

  sweep_bands(*factorized.make_solver(weights), matrix.rows(), static_cast<int>(matrix.columns()), sparsity, tick);

  std::atomic<std::int64_t> zeros = 0;
  parallel_for(matrix.rows(), [&](std::int64_t row) {
    zeros += std::ranges::count(row_of(row), 0.0F);
    store_row(row_of(row), matrix, row);
  });
  return zeros;
}

}  // namespace halfweight
