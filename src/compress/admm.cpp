#include "compress/admm.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace halfweight {
namespace {

using pruning::AdmmPass;

// The damping and the penalty are fractions of each diagonal entry of the Hessian, as if the inputs had unit norms.
// The paper's damping is 0.1, which fits the calibration text more closely and other text less well.
constexpr double kDamping = 0.2;
constexpr double kPenalty = 1;
// An iteration costs one GEMM of rows x columns x columns.
constexpr int kIterations = 10;

// The fraction of the final zeros that an iteration makes. It grows quickly at first (Zhu and Gupta, arXiv 1710.01878),
// which leaves most iterations for the weights near the threshold. The ADMM paper's schedule grows slowly at first, and
// leaves a larger error after twice as many iterations.
double schedule(int iteration) { return 1 - std::pow(1 - (static_cast<double>(iteration) / kIterations), 3); }

void iterate(pruning::AdmmSolver& solver, std::int64_t weights, Sparsity sparsity, const std::function<void()>& tick) {
  const Pattern* pattern = std::get_if<Pattern>(&sparsity);
  // With an N:M pattern, the threshold rises above all weights, and only the best N of each group are kept.
  const double share = pattern != nullptr ? 1 : std::get<double>(sparsity);
  pruning::Choice choice;
  if (pattern != nullptr) choice = {.kept = pattern->kept, .group = pattern->group};
  for (int iteration = 1; iteration <= kIterations; ++iteration) {
    solver.apply(AdmmPass::kScore, choice);
    choice.cut = radix_select(share_of(weights, share * schedule(iteration)), solver);
    solver.apply(AdmmPass::kProject, choice);
    solver.multiply();
    tick();
  }
  solver.apply(AdmmPass::kSettle, choice);
  solver.finish();
}

}  // namespace

Factorized invert_for_admm(pruning::Hessian& hessian) {
  Factorized factorized = damp_and_factorize(hessian, {.of_entry = kDamping + kPenalty});
  hessian.invert();
  return factorized;
}

std::int64_t prune_by_admm(StoredMatrix& matrix, const Factorized& inverted, Sparsity sparsity,
                           const std::function<void()>& tick) {
  std::vector<float> norms(inverted.diagonal.size());
  std::ranges::transform(inverted.diagonal, norms.begin(), [](double entry) {
    return static_cast<float>(std::sqrt(entry * kPenalty / (1 + kDamping + kPenalty)));
  });
  return update_weights(matrix, [&](std::span<float> weights) {
    iterate(*inverted.hessian->make_admm_solver(weights, norms), std::ssize(weights), sparsity, tick);
  });
}

}  // namespace halfweight
