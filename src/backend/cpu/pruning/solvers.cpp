#include "backend/cpu/pruning/solvers.h"

#include <algorithm>
#include <mutex>

#include "backend/cpu/multiplier.h"
#include "backend/cpu/pruning/algebra.h"
#include "backend/cpu/tasks.h"
#include "base/memory.h"

namespace halfweight::cpu {
namespace {

using pruning::Histogram;
using pruning::kBandColumns;
using pruning::Key;

constexpr std::int64_t kRowsPerTask = 128;
constexpr std::int64_t kKeysPerTask = 1 << 16;

Histogram count_ranks(const Key* keys, std::int64_t count, pruning::RankRange range) {
  std::mutex mutex;
  Histogram histogram{};
  run_tasks(ceil_div(count, kKeysPerTask), [&](std::int64_t task) {
    Histogram own{};
    const std::int64_t end = std::min(count, (task + 1) * kKeysPerTask);
    for (std::int64_t at = task * kKeysPerTask; at < end; ++at) {
      const pruning::Rank bucket = range.bucket_of(pruning::rank_of(keys[at], at));
      if (bucket < own.size()) ++own[bucket];
    }
    const std::scoped_lock lock(mutex);
    std::ranges::transform(own, histogram, histogram.begin(), std::plus{});
  });
  return histogram;
}

class SweepSolver final : public pruning::SweepSolver {
 public:
  SweepSolver(std::span<float> weights, const float* factor, std::int64_t rows, std::int64_t columns)
      : scratch_(rows * (columns + kBandColumns), Paging::kHuge),
        keys_(rows * kBandColumns),
        band_{.weights = weights.data(),
              .updates = scratch_.data(),
              .errors = scratch_.data() + weights.size(),
              .factor = factor,
              .rows = rows,
              .columns = columns} {}

  void move_to(int first, int width) override {
    band_.first = first;
    band_.width = width;
    const auto score = [&](std::int64_t row) {
      for (int i = 0; i < width; ++i) keys_.data()[band_.position(row, i)] = band_.key(row, i);
    };
    for_each_token(band_.rows, score, kRowsPerTask);
  }

  Histogram count_buckets(pruning::RankRange range) override {
    return count_ranks(keys_.data(), band_.rows * band_.width, range);
  }

  void sweep(const pruning::Choice& choice) override {
    settle_band([&](std::int64_t row) { pruning::sweep_row(band_, row, choice); });
  }

  void set_grids(std::span<const format::LevelGrid> of_groups, std::span<const std::int32_t> column_groups) override {
    grids_ = {of_groups.data(), column_groups.data(), std::ssize(of_groups) / band_.rows};
  }

  void set_updates(std::span<const float> updates) override { std::ranges::copy(updates, band_.updates); }

  void round(int first, int width) override {
    band_.first = first;
    band_.width = width;
    settle_band([&](std::int64_t row) { pruning::round_row(band_, row, grids_); });
  }

  void finish() override {}

 private:
  /// Calls `settle_row` for each row, and passes the errors that it leaves on to the columns after the band.
  void settle_band(const auto& settle_row) {
    const pruning::Band& now = band_;
    const DenseView shares{now.factor + now.at(now.first, now.width), now.columns - now.end(), now.width, now.columns};
    run_tasks(ceil_div(now.rows, kRowsPerTask), [&](std::int64_t task) {
      const std::int64_t first = task * kRowsPerTask;
      const std::int64_t rows = std::min(kRowsPerTask, now.rows - first);
      for (std::int64_t row = first; row < first + rows; ++row) settle_row(row);
      if (shares.rows == 0) return;
      subtract_product(shares, {now.errors + (first * kBandColumns), now.width, rows, kBandColumns},
                       now.updates + now.at(first, now.width), now.columns);
    });
  }

  Buffer<float> scratch_;
  Buffer<Key> keys_;
  pruning::Band band_;
  pruning::Grids grids_;
};

/// Its GEMMs run on the engine's kernels, which choose the processor's widest vectors at run time, unlike Eigen's.
class AdmmSolver final : public pruning::AdmmSolver {
 public:
  AdmmSolver(std::span<float> weights, std::span<const float> norms, const MatrixView& inverse)
      : scratch_(2 * std::ssize(weights), Paging::kHuge),
        keys_(std::ssize(weights), Paging::kHuge),
        state_{.weights = weights.data(),
               .updates = scratch_.data(),
               .gaps = scratch_.data() + weights.size(),
               .keys = keys_.data(),
               .norms = norms.data(),
               .rows = std::ssize(weights) / inverse.columns,
               .columns = static_cast<int>(inverse.columns)},
        inverse_(inverse),
        multiplier_(*find_kernels(chosen_instruction_set()), state_.rows, state_.columns) {}

  void apply(pruning::AdmmPass pass, const pruning::Choice& choice) override {
    for_each_token(state_.rows, [&](std::int64_t row) {
      // No store can change a local copy, so the compiler can move its tests out of the loop.
      const pruning::AdmmState state = state_;
      const pruning::Choice fixed = choice;
      for (int column = 0; column < state.columns; ++column) state.apply(pass, fixed, row, column);
    });
  }

  Histogram count_buckets(pruning::RankRange range) override {
    return count_ranks(state_.keys, state_.rows * state_.columns, range);
  }

  void multiply() override {
    multiplier_.set_input(state_.gaps, state_.rows, state_.columns);
    multiplier_.multiply(inverse_, {}, state_.updates, Write::kAdd);
  }

  void finish() override {}

 private:
  Buffer<float> scratch_;
  Buffer<Key> keys_;
  pruning::AdmmState state_;
  MatrixView inverse_;
  Multiplier multiplier_;
};

}  // namespace

std::unique_ptr<pruning::SweepSolver> make_sweep_solver(std::span<float> weights, const float* factor,
                                                        std::int64_t columns) {
  const std::int64_t rows = std::ssize(weights) / columns;
  pruning::require_solver_memory(rows * (columns + kBandColumns + kBandColumns));  // The updates, errors and keys.
  return std::make_unique<SweepSolver>(weights, factor, rows, columns);
}

std::unique_ptr<pruning::AdmmSolver> make_admm_solver(std::span<float> weights, std::span<const float> norms,
                                                      const MatrixView& inverse) {
  pruning::require_solver_memory(4 * std::ssize(weights));  // The updates, gaps and keys, and the multiplier's input.
  return std::make_unique<AdmmSolver>(weights, norms, inverse);
}

}  // namespace halfweight::cpu
