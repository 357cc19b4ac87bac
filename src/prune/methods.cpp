#include "prune/methods.h"

#include <vector>

#include "prune/admm.h"
#include "prune/masks.h"
#include "prune/sparsegpt.h"

namespace halfweight {
namespace {

BlockResult by_magnitude(const BlockJob& job) {
  BlockResult result;
  for (StoredMatrix& matrix : job.weights->matrices()) result.zeros += prune_by_magnitude(matrix, job.sparsity);
  return result;
}

template <auto Prune>
BlockResult with_squares(const BlockJob& job) {
  const Squares squares = job.calibration->measure_squares(*job.plan, *job.weights, job.step);
  BlockResult result;
  for (StoredMatrix& matrix : job.weights->matrices()) {
    result.zeros += Prune(matrix, squares[matrix.id], job.sparsity);
  }
  return result;
}

// `Prepare` runs once for each input, however many matrices read it.
template <auto Prepare, auto Prune>
BlockResult with_hessians(const BlockJob& job) {
  const Hessians hessians = job.calibration->measure_hessians(*job.plan, *job.weights, job.step);
  BlockResult result;
  std::vector<Factorized> prepared;
  for (const auto& hessian : hessians) {
    if (prepared.emplace_back(Prepare(*hessian)).overdamped) ++result.overdamped;
    job.poll();
  }
  for (StoredMatrix& matrix : job.weights->matrices()) {
    result.zeros += Prune(matrix, prepared[matrix.id], job.sparsity, job.poll);
  }
  return result;
}

}  // namespace

Method method_of(PruneMethod method) {
  switch (method) {
    case PruneMethod::kMagnitude:
      return by_magnitude;
    case PruneMethod::kWanda:
      return with_squares<prune_by_wanda>;
    case PruneMethod::kRia:
      return with_squares<prune_by_ria>;
    case PruneMethod::kSparseGpt:
      return with_hessians<factorize_for_sparsegpt, prune_by_sparsegpt>;
    case PruneMethod::kAuto:
    case PruneMethod::kAdmm:
      break;
  }
  return with_hessians<invert_for_admm, prune_by_admm>;
}

}  // namespace halfweight
