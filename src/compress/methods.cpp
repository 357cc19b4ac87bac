#include "compress/methods.h"

#include <atomic>
#include <span>
#include <utility>

#include "compress/admm.h"
#include "compress/drift.h"
#include "compress/gptq.h"
#include "compress/masks.h"
#include "compress/sparsegpt.h"

namespace halfweight {
namespace {

Method by_magnitude(Sparsity sparsity) {
  return [=](const BlockJob& job) {
    BlockResult result;
    for (StoredMatrix& matrix : job.weights->matrices()) {
      result.zeros += prune_by_magnitude(matrix, sparsity);
      job.poll();
    }
    return result;
  };
}

Method with_squares(decltype(&prune_by_wanda) prune, Sparsity sparsity) {
  return [=](const BlockJob& job) {
    BlockResult result;
    result.expert_tokens =
        change_by_squares(job, [&](std::span<const double> squares, std::span<StoredMatrix> readers) {
          for (StoredMatrix& matrix : readers) result.zeros += prune(matrix, squares, sparsity);
        });
    return result;
  };
}

// `prepare` runs once for each input, however many matrices read it. `goal` is a sparsity or a quantization.
Method with_hessians(Factorized (*prepare)(pruning::Hessian&), auto solve, const auto& goal) {
  return [=](const BlockJob& job) {
    std::atomic<std::int64_t> zeros = 0;
    std::atomic<int> overdamped = 0;
    std::vector<std::int64_t> tokens =
        change_by_hessians(job, [&](pruning::Hessian& hessian, std::span<StoredMatrix> readers) {
          const Factorized prepared = prepare(hessian);
          if (prepared.overdamped) ++overdamped;
          job.poll();
          for (StoredMatrix& matrix : readers) zeros += solve(matrix, prepared, goal, job.poll);
        });
    return BlockResult{zeros, overdamped, std::move(tokens)};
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
  const auto plain = [](StoredMatrix& matrix, const Factorized& factorized, const format::Quantization& goal,
                        const Tick& tick) { return quantize_by_gptq(matrix, factorized, goal, tick); };
  return [=, others = with_hessians(factorize_for_gptq, plain, quantization)](BlockJob job) {
    Calibration& calibration = *job.calibration;
    const Plan& plan = job.weights->plan();
    calibration.advance_source(plan, *job.weights, job.poll);
    job.postponed = drift_corrector(plan.blocks.front());
    BlockResult result = others(job);
    change_by_drift(job, [&](pruning::Hessian& hessian, const pruning::ErrorSums& drift, StoredMatrix& matrix) {
      std::vector<float> correction = drift_correction(calibration.workbench(), hessian, drift, calibration.tokens());
      const Factorized factorized = factorize_for_gptq(hessian);
      if (factorized.overdamped) ++result.overdamped;
      result.zeros += quantize_by_gptq(matrix, factorized, quantization, job.poll, correction);
    });
    return result;
  };
}

}  // namespace halfweight
