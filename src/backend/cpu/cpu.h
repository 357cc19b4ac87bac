// The CPU back end's entry points; backend.h, linear_layer.h and linear_timing.h state their contracts.
#pragma once

#include "backend/backend.h"
#include "backend/linear_layer.h"
#include "backend/linear_timing.h"

namespace halfweight::cpu {

std::unique_ptr<Backend> make_backend(const Plan& plan, const TensorSource& tensors, const BackendOptions& options,
                                      const Progress& progress);
LinearReport time_linear(const Linear& linear, const TensorSource& tensors, DType dtype, Format format,
                         std::span<const int> batches);
double measure_bandwidth();
std::shared_ptr<const LinearLayer> make_layer(const DenseLinear& dense, Format format);

}  // namespace halfweight::cpu
