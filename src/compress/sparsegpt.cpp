#include "compress/sparsegpt.h"

#include <algorithm>

namespace halfweight {
namespace {

void sweep_bands(pruning::SweepSolver& solver, std::int64_t rows, int columns, Sparsity sparsity,
                 const std::function<void()>& tick) {
  const Pattern* pattern = std::get_if<Pattern>(&sparsity);
  // With an N:M pattern, each group's mask is chosen when the sweep reaches it, so a band must hold whole groups.
  const int width = pruning::kBandColumns - (pattern != nullptr ? pruning::kBandColumns % pattern->group : 0);
  for (int first = 0; first < columns; first += width) {
    const int end = std::min(first + width, columns);
    solver.move_to(first, end - first);
    if (pattern != nullptr) {
      solver.sweep({.kept = pattern->kept, .group = pattern->group});
    } else {
      // The count is rounded so that the zeros of all bands add up to the matrix's share.
      const double share = std::get<double>(sparsity);
      const std::int64_t count =
          std::min(share_of(rows * end, share) - share_of(rows * first, share), rows * (end - first));
      solver.sweep({.cut = radix_select(count, solver)});
    }
    tick();
  }
  solver.finish();
}

}  // namespace

Factorized factorize_for_sparsegpt(pruning::Hessian& hessian) {
  constexpr Damping kPapersDamping{.of_mean = 0.01};
  return damp_and_factorize(hessian, kPapersDamping);
}

std::int64_t prune_by_sparsegpt(StoredMatrix& matrix, const Factorized& factorized, Sparsity sparsity,
                                const std::function<void()>& tick) {
  return update_weights(matrix, [&](std::span<float> weights) {
    sweep_bands(*factorized.hessian->make_sweep_solver(weights), matrix.rows(), static_cast<int>(matrix.columns()),
                sparsity, tick);
  });
}

}  // namespace halfweight
