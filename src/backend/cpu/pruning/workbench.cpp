// The CPU's implementation of backend/pruning.h.
#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>

#include "backend/cpu/cpu.h"
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/matrix.h"
#include "backend/cpu/pruning/algebra.h"
#include "backend/cpu/pruning/solvers.h"
#include "backend/cpu/tasks.h"
#include "backend/pruning.h"
#include "base/memory.h"
#include "halfweight/error.h"

namespace halfweight::cpu {
namespace {

Buffer<float> checked_buffer(std::int64_t count) {
  pruning::require_solver_memory(count);
  Buffer<float> buffer(count, Paging::kHuge);
  std::fill_n(buffer.data(), count, 0.0F);  // Takes the memory now, so that the next check sees it.
  return buffer;
}

/// The input's channels from `block * kDepth` on, with a column for each token.
DenseView block_of(const TapInput& tapped, std::int64_t block, std::int64_t columns) {
  const auto& input = std::get<CpuTapInput>(tapped);
  const std::int64_t first = block * kDepth;
  return {.data = input.values + (first * input.tokens),
          .rows = std::min(kDepth, columns - first),
          .columns = input.tokens,
          .stride = kDepth};
}

class Squares final : public Tap {
 public:
  explicit Squares(int columns) : sums_(columns) {}

  void add(const TapInput& input) override {
    run_tasks(ceil_div<std::int64_t>(std::ssize(sums_), kDepth), [&](std::int64_t block) {
      const DenseView view = block_of(input, block, std::ssize(sums_));
      double* const sums = &sums_[block * kDepth];
      for (std::int64_t token = 0; token < view.columns; ++token) {
        const float* x = view.data + (token * view.stride);
        for (std::int64_t i = 0; i < view.rows; ++i) sums[i] += static_cast<double>(x[i]) * x[i];
      }
    });
  }
  [[nodiscard]] std::vector<double> squares() const override { return sums_; }

 private:
  std::vector<double> sums_;
};

class Hessian final : public pruning::Hessian {
 public:
  explicit Hessian(int columns) : size_(columns), values_(checked_buffer(size_ * size_)) {}

  /// Sums only the upper triangle. `factorize` reverses the matrix, which makes that the lower triangle.
  void add(const TapInput& input) override {
    const std::int64_t blocks = ceil_div(size_, kDepth);
    run_tasks(blocks * blocks, [&](std::int64_t task) {
      const std::int64_t row = task % blocks;
      const std::int64_t column = task / blocks;
      if (row > column) return;
      add_outer_product(block_of(input, row, size_), block_of(input, column, size_),
                        values_.data() + (((column * size_) + row) * kDepth), size_);
    });
  }

  [[nodiscard]] std::vector<double> diagonal() const override {
    std::vector<double> entries(size_);
    for (std::int64_t i = 0; i < size_; ++i) entries[i] = values_.data()[i * (size_ + 1)];
    return entries;
  }

  void add_sums(const pruning::Hessian& other, float weight) override {
    const float* const terms = dynamic_cast<const Hessian&>(other).values_.data();
    for_each_token(size_, [&, sums = values_.data()](std::int64_t column) {
      for (std::int64_t i = column * size_; i <= column * (size_ + 1); ++i) sums[i] += weight * terms[i];
    });
  }

  void add_to_diagonal(float term) override {
    for (std::int64_t i = 0; i < size_; ++i) values_.data()[i * (size_ + 1)] += term;
  }

  void reorder(std::span<const std::int32_t> order) override {
    Buffer<float> reordered = checked_buffer(size_ * size_);
    run_tasks(size_, [&](std::int64_t column) {
      for (std::int64_t row = 0; row <= column; ++row) {
        reordered.data()[(column * size_) + row] =
            pruning::reordered_sum(values_.data(), size_, order.data(), row, column);
      }
    });
    values_ = std::move(reordered);
  }

  bool factorize(float scale, std::span<const float> diagonal) override {
    const std::span<float> values(values_.data(), size_ * size_);
    Buffer<float> lower = checked_buffer(size_ * size_);
    std::ranges::transform(std::views::reverse(values), lower.data(), [scale](float sum) { return scale * sum; });
    for (std::int64_t i = 0; i < size_; ++i) lower.data()[i * (size_ + 1)] = diagonal[size_ - 1 - i];
    if (!cholesky(lower.data(), size_)) return false;
    invert_transposed(lower.data(), size_, values.data());  // Read by rows, that is L^-1.
    std::ranges::reverse(values);
    return true;
  }

  std::unique_ptr<pruning::SweepSolver> make_sweep_solver(std::span<float> weights) override {
    return cpu::make_sweep_solver(weights, values_.data(), size_);
  }

  void invert() override {
    Buffer<float> inverse = checked_buffer(size_ * size_);
    add_square(values_.data(), size_, inverse.data());  // Read by columns, the upper factor is the lower.
    values_ = {};
    inverse_.emplace(size_, size_, DType::kBFloat16, Format::kDense, [&](std::int64_t first_row, std::span<Half> out) {
      std::ranges::transform(std::span(inverse.data() + (first_row * size_), out.size()), out.begin(),
                             [](float value) { return to_half(value, DType::kBFloat16); });
    });
  }

  std::unique_ptr<pruning::AdmmSolver> make_admm_solver(std::span<float> weights,
                                                        std::span<const float> norms) override {
    if (!inverse_) throw Error("ADMM was started before its Hessian was inverted");
    return cpu::make_admm_solver(weights, norms, inverse_->view());
  }

  /// After `factorize`. Read by columns, the upper factor is a lower one, F, and H^-1 is F F^T.
  [[nodiscard]] DenseView lower_factor() const { return {values_.data(), size_, size_, size_}; }

 private:
  std::int64_t size_;
  Buffer<float> values_;
  std::optional<Matrix> inverse_;
};

/// It holds the negated sums, column-major.
class ErrorSums final : public pruning::ErrorSums {
 public:
  ErrorSums(int rows, int columns) : rows_(rows), columns_(columns), negated_(checked_buffer(rows_ * columns_)) {}

  void add(const TapInput& input, std::span<const float> wanted, std::span<const float> actual) override {
    std::vector<float> excess(wanted.size());
    std::ranges::transform(actual, wanted, excess.begin(), std::minus{});
    run_tasks(ceil_div(columns_, kDepth), [&](std::int64_t block) {
      const DenseView x = block_of(input, block, columns_);
      add_outer_product({excess.data(), rows_, x.columns, rows_}, x, negated_.data() + (block * kDepth * rows_), rows_);
    });
  }

  [[nodiscard]] std::vector<float> times_inverse(const pruning::Hessian& factorized) const override {
    constexpr std::int64_t kRowsPerTask = 64;
    const DenseView factor = dynamic_cast<const Hessian&>(factorized).lower_factor();
    pruning::require_solver_memory(rows_ * columns_);
    std::vector<float> result(rows_ * columns_);
    run_tasks(ceil_div(rows_, kRowsPerTask), [&](std::int64_t task) {
      const std::int64_t first = task * kRowsPerTask;
      const std::int64_t rows = std::min(kRowsPerTask, rows_ - first);
      std::vector<float> times_factor(rows * columns_);
      subtract_product({negated_.data() + first, rows, columns_, rows_}, factor, times_factor.data(), rows);
      add_outer_product(factor, {times_factor.data(), rows, columns_, rows}, &result[first * columns_], columns_);
    });
    return result;
  }

 private:
  std::int64_t rows_;
  std::int64_t columns_;
  Buffer<float> negated_;
};

class Workbench final : public pruning::Workbench {
 public:
  std::span<float> allocate_residual(std::int64_t /*count*/) override { return {}; }
  void copy_residual(std::span<const float> from, std::span<float> to) const override {
    std::ranges::copy(from, to.begin());
  }
  [[nodiscard]] std::int64_t free_bytes() const override { return free_memory(); }
  std::unique_ptr<Tap> make_tap(int columns) override { return std::make_unique<Squares>(columns); }
  std::unique_ptr<pruning::Hessian> make_hessian(int columns) override { return std::make_unique<Hessian>(columns); }
  std::unique_ptr<pruning::ErrorSums> make_error_sums(int rows, int columns) override {
    return std::make_unique<ErrorSums>(rows, columns);
  }

  void split(const PlannedMatrix& /*matrix*/, const TapInput& input,
             const pruning::ExpertVisitor& visit) const override {
    const auto& own = std::get<CpuTapInput>(input);
    visit(own.expert, input, own.tokens);
  }
};

}  // namespace

std::unique_ptr<pruning::Workbench> make_workbench() { return std::make_unique<Workbench>(); }

}  // namespace halfweight::cpu
