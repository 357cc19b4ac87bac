// The GPU back end's entry points; the headers of src/backend state their contracts.
#pragma once

#include "backend/backend.h"
#include "backend/linear_layer.h"
#include "backend/linear_timing.h"
#include "backend/pruning.h"
#include "base/storage.h"
#include "halfweight/tune.h"
#include "model/model.h"

namespace halfweight::gpu {

/// Why the back end cannot run on this machine, or nothing if it can.
std::string obstacle();

/// Refuses a plan that the kernels are too small for.
void check_limits(const Plan& plan);

std::unique_ptr<Backend> make_backend(const Plan& plan, const TensorSource& tensors, const BackendOptions& options,
                                      const Progress& progress);
LinearReport time_linear(const Linear& linear, const TensorSource& tensors, DType dtype, Storage storage,
                         std::span<const int> batches, bool each_path);
double measure_bandwidth();
std::unique_ptr<pruning::Workbench> make_workbench();
std::shared_ptr<const LinearLayer> make_layer(const DenseLinear& dense, Storage storage, void* stream);

/// The most memory that the process's allocations have taken from the device since the last reset.
std::int64_t peak_bytes();
void reset_peak_bytes();

// The CPU has no counterpart of these; halfweight/bench.h and halfweight/tune.h state their contracts.
AttentionReport time_attention(std::span<const AttentionCase> cases, DType dtype, bool prefill,
                               const Progress& progress);
TuneReport tune(const Model& model, Storage storage, const Progress& progress);

}  // namespace halfweight::gpu
