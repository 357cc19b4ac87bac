#include "compress/drift.h"

#include <algorithm>
#include <cmath>

#include "compress/gptq.h"

namespace halfweight {
namespace {

// The ridge is the sum of these, in units of a usual entry of the Hessian's diagonal. The second is multiplied by the
// matrix's inputs over the calibration's tokens, so that the regression does not fit the noise of a short text.
constexpr double kLeastRidge = 0.05;
constexpr double kRidgeOfFewTokens = 2;

}  // namespace

std::optional<MatrixId> drift_corrector(const Block& block) {
  if (block.mlp.router || block.mlp.branch_norm) return std::nullopt;
  return block.mlp.down;
}

std::vector<float> drift_correction(pruning::Workbench& workbench, const pruning::Hessian& hessian,
                                    const pruning::ErrorSums& drift, std::int64_t tokens) {
  const std::vector<double> squares = hessian.squares();
  const auto copy = workbench.make_hessian(static_cast<int>(squares.size()));
  copy->add_sums(hessian, 1);
  const double ridge =
      kLeastRidge + (kRidgeOfFewTokens * static_cast<double>(squares.size()) / static_cast<double>(tokens));
  const Factorized factorized = damp_and_factorize(*copy, damping_of_usual_entry(squares, ridge));
  std::vector<float> correction = drift.times_inverse(*copy);
  for (float& value : correction) value *= factorized.scale;
  if (!std::ranges::all_of(correction, [](float value) { return std::isfinite(value); })) correction.clear();
  return correction;
}

}  // namespace halfweight
