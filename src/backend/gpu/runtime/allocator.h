#pragma once

#include <cstdint>
#include <memory>

#include "base/interface.h"

namespace halfweight::gpu {

/// One GPU's source of memory, which `DeviceBuffer` uses. That GPU must be the current one. A thread that allocates or
/// frees while a graph is being captured needs a `RelaxedScope`.
class Allocator : public Interface {
 public:
  /// The memory is ready for work on `cudaStreamPerThread`.
  virtual void* reserve(std::size_t bytes) = 0;
  virtual void release(void* data) = 0;
  /// While the result lives, released memory is kept for later allocations. It is null if that is not possible.
  virtual std::shared_ptr<void> retain() { return nullptr; }
  /// The most memory that was held at once since the last reset.
  virtual std::int64_t peak_bytes() = 0;
  virtual void reset_peak_bytes() = 0;
};

std::unique_ptr<Allocator> make_allocator(int ordinal);
/// NVIDIA only. Returns null if the GPU has no memory pool, or if `HALFWEIGHT_GPU_MEMORY_POOL` turns it off.
std::unique_ptr<Allocator> make_pool_allocator(int ordinal);

}  // namespace halfweight::gpu
