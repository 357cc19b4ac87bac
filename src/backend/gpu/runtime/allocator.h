// Device memory straight from the driver, for `DeviceMemory` where there is no pool. As with a pool, a thread needs
// CUDA's relaxed capture mode to allocate or free while a graph is being captured.
#pragma once

#include <cstddef>
#include <cstdint>

namespace halfweight::gpu::unpooled {

void* reserve(std::size_t bytes);
void release(void* data);

/// The most that was held at once since the last reset, without the driver's rounding.
std::int64_t peak_bytes();
void reset_peak_bytes();

}  // namespace halfweight::gpu::unpooled
