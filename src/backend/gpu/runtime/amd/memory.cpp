// Device memory comes straight from the driver. HIP's pools are known to hand out memory that is later overwritten
// (https://github.com/ROCm/rocm-systems/issues/10943).
#include "backend/gpu/runtime/allocator.h"
#include "backend/gpu/runtime/cuda.h"
#include "backend/timing.h"

namespace halfweight::gpu {

void* DeviceMemory::reserve(std::size_t bytes) { return unpooled::reserve(bytes); }
void DeviceMemory::release(void* data) { unpooled::release(data); }
std::shared_ptr<void> DeviceMemory::retain() { return nullptr; }

std::int64_t peak_bytes() { return unpooled::peak_bytes(); }
void reset_peak_bytes() { unpooled::reset_peak_bytes(); }

}  // namespace halfweight::gpu
