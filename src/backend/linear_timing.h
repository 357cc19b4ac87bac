#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "halfweight/options.h"
#include "model/plan.h"

namespace halfweight {

/// One matrix on one device: ours, the dense baseline and the memory floor, from one run.
struct LinearTiming {
  struct Batch {
    int batch = 0;
    double microseconds = 0;
    double baseline_microseconds = 0;
    /// The packed bytes at the speed of a plain read.
    double floor_microseconds = 0;
    /// Relative L2 distance between our result and the baseline's.
    double error = 0;
  };
  std::string device_name;
  std::string baseline;
  std::string format;
  double bits_per_weight = 0;
  /// Of all positions.
  double residual_share = 0;
  double bytes_per_second = 0;
  std::vector<Batch> batches;
};

/// Times y = x W^T with weights that never stay in a cache. `device` is resolved.
LinearTiming time_linear(Device device, const Linear& linear, const TensorSource& tensors, DType dtype, Format format,
                         std::span<const int> batches);

/// The speed of a plain read of the device's memory, in bytes a second. `device` is resolved.
double measure_bandwidth(Device device);

}  // namespace halfweight
