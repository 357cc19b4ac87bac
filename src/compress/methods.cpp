#include "compress/methods.h"

#include <vector>

#include "compress/admm.h"
#include "compress/gptq.h"
#include "compress/masks.h"
#include "compress/sparsegpt.h"

namespace halfweight {
namespace {

Method by_magnitude(Sparsity sparsity) {
  return [=](const BlockJob& job) {
    BlockResult result;
    for (StoredMatrix& matrix : job.weights->matrices()) result.zeros += prune_by_magnitude(matrix, sparsity);
    return result;
  };
}

Method with_squares(decltype(&prune_by_wanda) prune, Sparsity sparsity) {
  return [=](const BlockJob& job) {
    const Squares squares = job.calibration->measure_squares(*job.plan, *job.weights, job.step);
    BlockResult result;
    for (StoredMatrix& matrix : job.weights->matrices()) result.zeros += prune(matrix, squares[matrix.id], sparsity);
    return result;
  };
}

// `prepare` runs once for each input, however many matrices read it. `goal` is a sparsity or a quantization.
Method with_hessians(Factorized (*prepare)(pruning::Hessian&), auto solve, const auto& goal) {
  return [=](const BlockJob& job) {
    const Hessians hessians = job.calibration->measure_hessians(*job.plan, *job.weights, job.step);
    BlockResult result;
    std::vector<Factorized> prepared;
    for (const auto& hessian : hessians) {
      if (prepared.emplace_back(prepare(*hessian)).overdamped) ++result.overdamped;
      job.poll();
    }
    for (StoredMatrix& matrix : job.weights->matrices()) {
      result.zeros += solve(matrix, prepared[matrix.id], goal, job.poll);
    }
    return result;
  };
}

}  // namespace

Method pruning_method(PruneMethod method, Sparsity sparsity) {
  switch (method) {
    case PruneMethod::kMagnitude:
      return by_magnitude(sparsity);
    case PruneMethod::kWanda:
      return with_squares(prune_by_wanda, sparsity);
    case PruneMethod::kRia:
      return with_squares(prune_by_ria, sparsity);
    case PruneMethod::kSparseGpt:
      return with_hessians(factorize_for_sparsegpt, prune_by_sparsegpt, sparsity);
    case PruneMethod::kAuto:
    case PruneMethod::kAdmm:
      break;
  }
  return with_hessians(invert_for_admm, prune_by_admm, sparsity);
}

Method gptq_method(const format::Quantization& quantization) {
  return with_hessians(factorize_for_gptq, quantize_by_gptq, quantization);
}

}  // namespace halfweight
