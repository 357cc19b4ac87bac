#pragma once

#include <cstdint>
#include <string>

#include "backend/gpu/runtime/device_info.h"

namespace halfweight::gpu {

/// The first visible GPU; `CUDA_VISIBLE_DEVICES` selects it.
struct DeviceInfo {
  /// With the target, if that is not the GPU's own.
  std::string name;
  KernelSet target = KernelSet::kHopper;
  int multiprocessors = 0;
  /// The most that one block can have, on any GPU of the target if that is less.
  int shared_bytes = 0;
};

const DeviceInfo& device_info();
std::int64_t free_device_bytes();

}  // namespace halfweight::gpu
