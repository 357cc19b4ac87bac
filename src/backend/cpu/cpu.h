// The CPU back end's entry points; backend.h and linear_timing.h state their contracts.
#pragma once

#include "backend/backend.h"
#include "backend/linear_timing.h"

namespace halfweight::cpu {

std::unique_ptr<Backend> make_backend(const Plan& plan, const TensorSource& tensors, const BackendOptions& options,
                                      const Progress& progress);
LinearReport time_linear(const Linear& linear, const TensorSource& tensors, DType dtype, Format format,
                         std::span<const int> batches);
double measure_bandwidth();

}  // namespace halfweight::cpu
