#pragma once

#include <cstdint>
#include <string>

namespace halfweight::gpu {

/// The first visible GPU; `CUDA_VISIBLE_DEVICES` selects it.
struct DeviceInfo {
  std::string name;
  int multiprocessors = 0;
  /// The most that one block can have.
  int shared_bytes = 0;
};

const DeviceInfo& device_info();
std::int64_t free_device_bytes();

/// Allows a kernel all the shared memory of an SM. With one carve-out for all, kernels can share an SM.
void configure_kernel(const void* kernel);

}  // namespace halfweight::gpu
