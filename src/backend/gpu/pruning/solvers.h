// The GPU's solvers; backend/pruning.h states the contracts. Only `weights` and `norms` are in host memory.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "backend/gpu/pruning/algebra.h"
#include "backend/pruning.h"

namespace halfweight::gpu {

/// `stream` is the one on which `algebra` queues its work.
std::unique_ptr<pruning::SweepSolver> make_sweep_solver(std::span<float> weights, const float* factor,
                                                        std::int64_t columns, const Algebra& algebra, Stream stream);
std::unique_ptr<pruning::AdmmSolver> make_admm_solver(std::span<float> weights, std::span<const float> norms,
                                                      const float* inverse, const Algebra& algebra, Stream stream);

}  // namespace halfweight::gpu
