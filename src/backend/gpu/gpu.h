// The GPU back end's entry points; the headers of src/backend state their contracts.
#pragma once

#include "backend/calibration.h"
#include "backend/linear_layer.h"
#include "backend/profiling.h"
#include "backend/pruning.h"

namespace halfweight::gpu {

/// Why the back end cannot run on the visible GPU of this index, or nothing if it can.
std::string obstacle(int ordinal = 0);
/// All the memory of the first visible GPU, which must have no obstacle.
std::int64_t total_memory();

/// Refuses a plan that the kernels are too small for.
void check_limits(const Plan& plan);

std::unique_ptr<ProfilingBackend> make_backend(const Plan& plan, const TensorSource& tensors,
                                               const BackendOptions& options, const Progress& progress,
                                               const Techniques& techniques);
std::unique_ptr<CalibrationRunner> make_runner(const Plan& plan, const TensorSource& tensors,
                                               const BackendOptions& options, int pages);
std::unique_ptr<pruning::Workbench> make_workbench();
std::shared_ptr<const LinearLayer> make_layer(const DenseLinear& dense, Storage storage, void* stream);

}  // namespace halfweight::gpu
