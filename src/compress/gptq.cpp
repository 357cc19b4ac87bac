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

// The paper's damping is 0.01, which fits the calibration text more closely and other text less well.
constexpr Damping kGptqDamping{.of_mean = 0.05};

// Rounds `weights`, whose columns are in activation order, to their grids.
void round_bands(pruning::Hessian& hessian, std::span<float> weights, std::span<const LevelGrid> grids,
                 std::span<const std::int32_t> column_groups, const std::function<void()>& tick) {
  const auto solver = hessian.make_sweep_solver(weights);
  solver->set_grids(grids, column_groups);
  const auto columns = static_cast<int>(column_groups.size());
  for (int first = 0; first < columns; first += pruning::kBandColumns) {
    solver->round(first, std::min(pruning::kBandColumns, columns - first));
    tick();
  }
  solver->finish();
}

}  // namespace

Factorized factorize_for_gptq(pruning::Hessian& hessian) {
  const std::vector<double> squares = hessian.squares();
  std::vector<std::int32_t> order(squares.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int32_t column) { return std::pair(-squares[column], column); });
  hessian.reorder(order);
  Factorized factorized = damp_and_factorize(hessian, kGptqDamping);
  factorized.column_order = std::move(order);
  return factorized;
}

std::int64_t quantize_by_gptq(StoredMatrix& matrix, const Factorized& factorized,
                              const format::Quantization& quantization, const std::function<void()>& tick) {
  const std::vector<std::int32_t>& order = factorized.column_order;
  const auto columns = static_cast<int>(matrix.columns());
  const int group_columns = quantization.group_columns(columns);
  const int groups = quantization.groups(columns);
  std::vector<std::int32_t> column_groups(columns);
  std::ranges::transform(order, column_groups.begin(), [&](std::int32_t column) { return column / group_columns; });
  // Engines load scales in the model's 16-bit type, so a scale is a value of that type even in a float32 checkpoint.
  const DType scale_type = matrix.info.type == kStoredFloat16 ? DType::kFloat16 : DType::kBFloat16;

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
    for_each_row([&](std::int64_t index, std::span<float> row, std::span<const float> source) {
      for (std::int64_t group = 0; group < groups; ++group) {
        grids[(index * groups) + group] =
            search_grid(quantization.type, source.subspan(group * group_columns, group_columns), scale_type);
      }
      for (int i = 0; i < columns; ++i) row[i] = source[order[i]];
    });
    round_bands(*factorized.hessian, weights, grids, column_groups, tick);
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
