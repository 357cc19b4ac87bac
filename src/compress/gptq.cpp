#include "compress/gptq.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "base/parallel.h"
#include "compress/grid_search.h"

namespace halfweight {
namespace {

using format::LevelGrid;

// The paper's damping is 0.01 of the diagonal's mean, which fits the calibration more closely and other text less well.
constexpr double kDampingOfMean = 0.1;
// In a few matrices, massive activations make that mean thousands of times the usual entry, and so much damping would
// leave plain rounding. So the mean counts for at most this many times the median.
constexpr double kMostMedians = 8;
// The sums of those massive channels have rounding errors that are larger than the damping, and this covers them.
constexpr double kDampingOfEntry = 1e-4;

// For each of the model's columns, what a squared error in it costs once the later columns have compensated for it.
std::vector<float> error_costs(const Factorized& factorized) {
  const std::vector<double> pivots = factorized.hessian->diagonal();
  std::vector<float> costs(pivots.size());
  for (std::size_t i = 0; i < costs.size(); ++i) {
    costs[factorized.column_order[i]] = static_cast<float>(1 / (pivots[i] * pivots[i]));
  }
  // A channel that the calibration left at 0 may be active on other text, so it counts as the least active one does.
  const auto dead = std::ranges::find(factorized.diagonal, kDeadDiagonal) - factorized.diagonal.begin();
  const auto order = std::span(factorized.column_order);
  for (const std::int32_t column : order.subspan(dead)) costs[column] = dead == 0 ? 1 : costs[order[dead - 1]];
  return costs;
}

// Adds a row's correction to those of its weights that are not zero, and then puts it into activation order.
void apply_correction(std::span<float> correction, std::span<const std::int32_t> order, std::span<float> weights) {
  const std::vector<float> natural(correction.begin(), correction.end());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] != 0) weights[i] += natural[i];
    correction[i] = natural[order[i]];
  }
}

// Rounds `weights` to their grids. Their columns are in activation order, and so are those of `correction`.
void round_bands(pruning::Hessian& hessian, std::span<float> weights, std::span<const float> correction,
                 std::span<const LevelGrid> grids, std::span<const std::int32_t> column_groups,
                 const std::function<void()>& tick) {
  const auto solver = hessian.make_sweep_solver(weights);
  solver->set_grids(grids, column_groups);
  if (!correction.empty()) solver->set_updates(correction);
  const auto columns = static_cast<int>(column_groups.size());
  for (int first = 0; first < columns; first += pruning::kBandColumns) {
    solver->round(first, std::min(pruning::kBandColumns, columns - first));
    tick();
  }
  solver->finish();
}

}  // namespace

Damping damping_of_usual_entry(std::vector<double> squares, double share) {
  const double mean = std::reduce(squares.begin(), squares.end()) / static_cast<double>(squares.size());
  std::erase(squares, 0.0);
  std::ranges::sort(squares, std::greater{});
  const double usual = squares.empty() ? 1 : std::min(1.0, kMostMedians * squares[squares.size() / 2] / mean);
  return {.of_mean = share * usual, .of_entry = kDampingOfEntry};
}

Factorized factorize_for_gptq(pruning::Hessian& hessian) {
  const std::vector<double> squares = hessian.squares();
  std::vector<std::int32_t> order(squares.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int32_t column) { return std::pair(-squares[column], column); });
  hessian.reorder(order);
  Factorized factorized = damp_and_factorize(hessian, damping_of_usual_entry(squares, kDampingOfMean));
  factorized.column_order = std::move(order);
  return factorized;
}

std::int64_t quantize_by_gptq(StoredMatrix& matrix, const Factorized& factorized,
                              const format::Quantization& quantization, const std::function<void()>& tick,
                              std::span<float> correction) {
  const std::vector<std::int32_t>& order = factorized.column_order;
  const auto columns = static_cast<int>(matrix.columns());
  const int group_columns = quantization.group_columns(columns);
  const int groups = quantization.groups(columns);
  std::vector<std::int32_t> column_groups(columns);
  std::ranges::transform(order, column_groups.begin(), [&](std::int32_t column) { return column / group_columns; });
  // Engines load scales in the model's 16-bit type, so a scale is a value of that type even in a float32 checkpoint.
  const DType scale_type = native_dtype(matrix.info.type);

  const std::vector<float> costs = error_costs(factorized);
  std::vector<LevelGrid> grids(matrix.rows() * groups);
  format::QuantizedRows& result = matrix.quantized;
  result.levels.resize(matrix.info.elements());
  const std::int64_t zeros = update_weights(matrix, [&](std::span<float> weights) {
    // `body` gets a row's index, its weights and a copy of them.
    const auto for_each_row = [&](const auto& body) {
      parallel_for(matrix.rows(), [&](std::int64_t index) {
        const std::span<float> row = weights.subspan(index * columns, columns);
        body(index, row, std::vector(row.begin(), row.end()));
      });
    };
    for_each_row([&](std::int64_t index, std::span<float> row, std::vector<float> target) {
      for (int i = 0; i < columns; ++i) row[i] = target[order[i]];
      if (!correction.empty()) apply_correction(correction.subspan(index * columns, columns), order, target);
      for (std::int64_t group = 0; group < groups; ++group) {
        const std::int64_t first = group * group_columns;
        grids[(index * groups) + group] =
            search_grid(quantization.type, std::span(target).subspan(first, group_columns),
                        std::span(costs).subspan(first, group_columns), scale_type);
      }
    });
    round_bands(*factorized.hessian, weights, correction, grids, column_groups, tick);
    for_each_row([&](std::int64_t index, std::span<float> row, std::span<const float> rounded) {
      for (int i = 0; i < columns; ++i) {
        row[order[i]] = rounded[i];
        result.levels[(index * columns) + order[i]] = grids[(index * groups) + column_groups[i]].nearest(rounded[i]);
      }
    });
  });
  for (const LevelGrid& grid : grids) result.scales.push_back(grid.scale);
  return zeros;
}

}  // namespace halfweight
