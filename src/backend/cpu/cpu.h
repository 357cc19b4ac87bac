// The CPU back end's entry points; the headers of src/backend state their contracts.
#pragma once

#include "backend/backend.h"
#include "backend/linear_layer.h"
#include "backend/linear_timing.h"
#include "backend/pruning.h"
#include "base/storage.h"

namespace halfweight::cpu {

std::unique_ptr<Backend> make_backend(const Plan& plan, const TensorSource& tensors, const BackendOptions& options,
                                      const Progress& progress);
LinearReport time_linear(const Linear& linear, const TensorSource& tensors, DType dtype, Storage storage,
                         std::span<const int> batches);
double measure_bandwidth();
std::shared_ptr<const LinearLayer> make_layer(const DenseLinear& dense, Storage storage);
std::unique_ptr<pruning::Workbench> make_workbench();

}  // namespace halfweight::cpu
