#pragma once

#include <map>
#include <mutex>

#include "backend/gpu/runtime/device_info.h"

namespace halfweight::gpu {

/// The kernels that have been set up on one GPU. CUDA keeps a kernel's attributes for each GPU separately.
class LoadedKernels {
 public:
  explicit LoadedKernels(const DeviceInfo& device) : device_(device) {}

  /// Sets the kernel up if it is new, and returns whether it takes part in dependent launch.
  bool overlaps(const void* function);

 private:
  bool set_up(const void* function) const;

  const DeviceInfo& device_;
  std::mutex mutex_;
  std::map<const void*, bool> overlaps_;
};

}  // namespace halfweight::gpu
