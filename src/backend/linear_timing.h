#pragma once

#include <span>

#include "base/storage.h"
#include "halfweight/bench.h"
#include "model/plan.h"

namespace halfweight {

/// Times y = x W^T with weights that never stay in a cache. `device` is resolved.
/// The report's name and shape are left to the caller.
LinearReport time_linear(Device device, const Linear& linear, const TensorSource& tensors, DType dtype, Storage storage,
                         std::span<const int> batches, bool each_path = false);

/// The speed of a plain read of the device's memory, in bytes a second. `device` is resolved.
double measure_bandwidth(Device device);

}  // namespace halfweight
