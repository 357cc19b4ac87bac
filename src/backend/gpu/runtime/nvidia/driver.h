#pragma once

#include <string>

#include "backend/gpu/runtime/cuda.h"

namespace halfweight::gpu {

/// What CUDA says about a GPU. A version is 1000 x major + 10 x minor.
struct DriverReport {
  /// The result of asking for the GPU's properties.
  cudaError_t status = cudaSuccess;
  /// The newest CUDA that the driver supports, or 0 without a driver.
  int driver_version = 0;
  /// The CUDA that halfweight was built with.
  int toolkit_version = CUDART_VERSION;
  /// The GPU's compute capability, if `status` is success.
  int major = 0;
  int minor = 0;
  std::string name;
};

/// Why the GPU cannot be used and what to do about it, or nothing.
std::string obstacle_in(const DriverReport& report);

}  // namespace halfweight::gpu
