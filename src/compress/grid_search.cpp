#include "compress/grid_search.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace halfweight {
namespace {

using format::LevelGrid;
using format::LevelType;

// The search tries these multiples of the scale that puts the group's largest weight on the outermost level, -8. The
// first is large enough that the other side of the grid, which ends at 7, clips next to nothing.
constexpr int kCandidates = 16;
constexpr float kLargestMultiple = 1.125F;
constexpr float kMultipleStep = 0.025F;
// The least positive float16. compressed-tensors divides by a scale, so even that of a group of zeros must not be 0.
constexpr float kLeastScale = 0x1p-24F;

using Lanes = std::array<float, kCandidates>;

// The squared error that each scale leaves, in units of the first. Each candidate has its own vector lane.
Lanes squared_errors(std::span<const float> weights, std::span<const float> costs, const Lanes& scales) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it rounds a float to an integer.
  Lanes inverses;
  for (int i = 0; i < kCandidates; ++i) inverses[i] = 1 / scales[i];
  Lanes errors{};
  for (std::size_t at = 0; at < weights.size(); ++at) {
    for (int i = 0; i < kCandidates; ++i) {
      const float exact = weights[at] * inverses[i];
      // This clamps it from -8 to 7 without comparisons, which GCC would not vectorize.
      const float clamped = (std::abs(exact + 8) - std::abs(exact - 7) - 1) / 2;
      const float error = exact - ((clamped + kRounder) - kRounder);
      errors[i] += costs[at] * error * error;
    }
  }
  for (int i = 0; i < kCandidates; ++i) errors[i] *= (scales[i] * inverses[0]) * (scales[i] * inverses[0]);
  return errors;
}

}  // namespace

LevelGrid search_grid(LevelType type, std::span<const float> weights, std::span<const float> costs, DType scale_type) {
  float lowest = 0;
  float highest = 0;
  for (const float weight : weights) lowest = std::min(lowest, weight), highest = std::max(highest, weight);
  LevelGrid grid = LevelGrid::covering(type, /*has_zero_point=*/false, lowest, highest, scale_type);
  if (grid.scale == 0) {
    grid.scale = kLeastScale;
  } else if (type == LevelType::kInt4) {
    Lanes scales;
    for (int i = 0; i < kCandidates; ++i) {
      const float multiple = kLargestMultiple - (kMultipleStep * static_cast<float>(i));
      scales[i] = LevelGrid::covering(type, false, multiple * lowest, multiple * highest, scale_type).scale;
    }
    const Lanes errors = squared_errors(weights, costs, scales);
    grid.scale = scales[std::ranges::min_element(errors) - errors.begin()];
  }
  return grid;
}

}  // namespace halfweight
