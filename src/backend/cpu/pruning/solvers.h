// The CPU's solvers; backend/pruning.h states the contracts. They work on the caller's weights in place.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "backend/cpu/layout.h"
#include "backend/pruning.h"

namespace halfweight::cpu {

std::unique_ptr<pruning::SweepSolver> make_sweep_solver(std::span<float> weights, const float* factor,
                                                        std::int64_t columns);
std::unique_ptr<pruning::AdmmSolver> make_admm_solver(std::span<float> weights, std::span<const float> norms,
                                                      const MatrixView& inverse);

}  // namespace halfweight::cpu
