// The parts of GPTQ that touch single values, shared by host and device code. compress/gptq.cpp has the rest.
#pragma once

#include <cmath>
#include <cstdint>

#include "backend/pruning_rules.h"
#include "format/quantized.h"

namespace halfweight::pruning {

/// Entry (row, column) of a Hessian whose channels are taken in `order`. `sums` is column-major, and only its upper
/// triangle is read.
HALFWEIGHT_SHARED inline float reordered_sum(const float* sums, std::int64_t size, const std::int32_t* order,
                                             std::int64_t row, std::int64_t column) {
  const std::int64_t a = order[row];
  const std::int64_t b = order[column];
  return a < b ? sums[(b * size) + a] : sums[(a * size) + b];
}

/// The values to which each weight of a matrix can be rounded. Arrays are in the device's memory.
struct Grids {
  /// [rows][groups].
  const format::LevelGrid* of_groups = nullptr;
  /// [columns]: the group of each column.
  const std::int32_t* column_groups = nullptr;
  std::int64_t groups = 0;
};

/// Rounds a row's weights in the band from left to right. Later weights compensate for each rounding error, as they do
/// for a dropped weight in `sweep_row`. A zero of the source stays zero.
HALFWEIGHT_SHARED inline void round_row(const Band& band, std::int64_t row, const Grids& grids) {
  float values[kBandColumns];
  for (int i = 0; i < band.width; ++i) values[i] = band.value(row, i);

  for (int i = 0; i < band.width; ++i) {
    float& weight = band.weights[band.at(row, i)];
    const format::LevelGrid grid = grids.of_groups[(row * grids.groups) + grids.column_groups[band.first + i]];
    const float wanted = std::isfinite(values[i]) ? values[i] : weight;  // An update that overflowed is left out.
    if (weight != 0) weight = grid.value(grid.nearest(wanted));
    band.compensate(row, i, wanted - weight, values);
  }
}

}  // namespace halfweight::pruning
