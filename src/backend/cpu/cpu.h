// The CPU back end's entry points; the headers of src/backend state their contracts.
#pragma once

#include "backend/calibration.h"
#include "backend/linear_layer.h"
#include "backend/profiling.h"
#include "backend/pruning.h"

namespace halfweight::cpu {

std::unique_ptr<ProfilingBackend> make_backend(const Plan& plan, const TensorSource& tensors,
                                               const BackendOptions& options, const Progress& progress);
std::unique_ptr<CalibrationRunner> make_runner(const Plan& plan, const TensorSource& tensors,
                                               const BackendOptions& options, int pages);
std::shared_ptr<const LinearLayer> make_layer(const DenseLinear& dense, Storage storage);
std::unique_ptr<pruning::Workbench> make_workbench();

}  // namespace halfweight::cpu
