// The CPU's share of pruning; backend/pruning.h states the contracts.
#include <algorithm>
#include <ranges>
#include <utility>

#include "backend/cpu/cpu.h"
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/memory.h"
#include "backend/cpu/pruning/algebra.h"
#include "backend/cpu/tasks.h"
#include "backend/pruning.h"

namespace halfweight::cpu {
namespace {

using pruning::kBandColumns;

constexpr std::int64_t kRowsPerTask = 128;

Buffer<float> checked_buffer(std::int64_t count) {
  require_memory(count * std::int64_t{sizeof(float)}, "SparseGPT", "close other programs, or use --method wanda");
  Buffer<float> buffer(count, Paging::kHuge);
  std::fill_n(buffer.data(), count, 0.0F);  // Takes the memory now, so that the next check sees it.
  return buffer;
}

/// The input's channels from `block * kDepth` on, with a column for each token.
DenseView block_of(const TapInput& input, std::int64_t block, std::int64_t columns) {
  const std::int64_t first = block * kDepth;
  return {.data = static_cast<const float*>(input.values) + (first * input.tokens),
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

class Solver final : public pruning::Solver {
 public:
  /// `scratch` holds the band's updates and errors.
  Solver(const pruning::Band& band, Buffer<float> scratch) : pruning::Solver(band), scratch_(std::move(scratch)) {}

  pruning::Histogram count_buckets() override {
    keys_.resize(band().rows * band().width);
    for_each_token(
        band().rows,
        [&](std::int64_t row) {
          for (int i = 0; i < band().width; ++i) keys_[band().position(row, i)] = band().key(row, i);
        },
        kRowsPerTask);
    pruning::Histogram histogram{};
    pruning::count_buckets(keys_, histogram);
    return histogram;
  }

  std::vector<pruning::Rank> gather_bucket(int bucket, std::int64_t size) override {
    std::vector<pruning::Rank> ranks;
    ranks.reserve(size);
    pruning::gather_bucket(keys_, 0, bucket, ranks);
    return ranks;
  }

  void sweep(const pruning::Choice& choice) override {
    const pruning::Band& now = band();
    const DenseView shares{now.factor + now.at(now.first, now.width), now.columns - now.end(), now.width, now.columns};
    run_tasks(ceil_div(now.rows, kRowsPerTask), [&](std::int64_t task) {
      const std::int64_t first = task * kRowsPerTask;
      const std::int64_t rows = std::min(kRowsPerTask, now.rows - first);
      for (std::int64_t row = first; row < first + rows; ++row) pruning::sweep_row(now, row, choice);
      if (shares.rows == 0) return;
      subtract_product(shares, {now.errors + (first * kBandColumns), now.width, rows, kBandColumns},
                       now.updates + now.at(first, now.width), now.columns);
    });
  }

  void finish() override {}  // The work is done in place.

 private:
  Buffer<float> scratch_;
  std::vector<pruning::Key> keys_;
};

class Hessian final : public pruning::Hessian {
 public:
  explicit Hessian(int columns) : size_(columns), values_(checked_buffer(size_ * size_)) {}

  /// Sums only the upper triangle, which the reversal turns into the lower.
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

  [[nodiscard]] std::vector<double> squares() const override {
    std::vector<double> diagonal(size_);
    for (std::int64_t i = 0; i < size_; ++i) diagonal[i] = values_.data()[i * (size_ + 1)];
    return diagonal;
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

  std::unique_ptr<pruning::Solver> make_solver(std::span<float> weights) override {
    const std::int64_t rows = std::ssize(weights) / size_;
    Buffer<float> scratch = checked_buffer(rows * (size_ + kBandColumns));
    const pruning::Band band{.weights = weights.data(),
                             .updates = scratch.data(),
                             .errors = scratch.data() + weights.size(),
                             .factor = values_.data(),
                             .rows = rows,
                             .columns = size_};
    return std::make_unique<Solver>(band, std::move(scratch));
  }

 private:
  std::int64_t size_;
  Buffer<float> values_;
};

class Workbench final : public pruning::Workbench {
 public:
  std::span<float> allocate_stream(std::int64_t /*count*/) override { return {}; }
  void copy(std::span<const float> from, float* to) override { std::ranges::copy(from, to); }
  std::unique_ptr<Tap> make_tap(int columns) override { return std::make_unique<Squares>(columns); }
  std::unique_ptr<pruning::Hessian> make_hessian(int columns) override { return std::make_unique<Hessian>(columns); }
};

}  // namespace

std::unique_ptr<pruning::Workbench> make_workbench() { return std::make_unique<Workbench>(); }

}  // namespace halfweight::cpu
