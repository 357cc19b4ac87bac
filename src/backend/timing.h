// What the benchmarks and the tuner measure on each device. halfweight/bench.h and tune.h state the contracts.
#pragma once

#include "halfweight/kernel_reports.h"
#include "halfweight/tune.h"
#include "model/model.h"

namespace halfweight::cpu {

/// Times y = x W^T with weights that never stay in a cache. The report's name and shape are left to the caller.
LinearReport time_linear(const PlannedMatrix& planned, const TensorSource& tensors, DType dtype,
                         std::span<const int> batches);
/// The speed of a plain read of the device's memory, in bytes a second.
double measure_bandwidth();

}  // namespace halfweight::cpu

namespace halfweight::gpu {

LinearReport time_linear(const PlannedMatrix& planned, const TensorSource& tensors, DType dtype,
                         std::span<const int> batches, bool each_path);
double measure_bandwidth();
AttentionReport time_attention(std::span<const AttentionCase> cases, DType dtype, CacheType cache, bool prefill,
                               const Progress& progress);
TuneReport tune(const Model& model, const Progress& progress);

/// The most memory that the process's allocations have taken from the device since the last reset.
std::int64_t peak_bytes();
void reset_peak_bytes();

}  // namespace halfweight::gpu
