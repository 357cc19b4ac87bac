// Device memory comes from CUDA's pool, which packs allocations tightly, where cudaMalloc would round each matrix up to
// 2 MiB. Some virtual GPUs have no pools, and there it comes from cudaMalloc after all.
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <string_view>

#include "backend/gpu/runtime/allocator.h"
#include "backend/gpu/runtime/cuda.h"
#include "backend/timing.h"
#include "base/text.h"

namespace halfweight::gpu {
namespace {

/// The same for the life of the process, since memory must be freed in the way that it was allocated.
bool uses_pool() {
  static const bool uses = [] {
    const char* const variable = std::getenv("HALFWEIGHT_GPU_MEMORY_POOL");
    const std::string_view setting = variable == nullptr ? "" : variable;
    if (setting == "0") return false;
    if (!setting.empty() && setting != "1") {
      throw InvalidArgument(text("HALFWEIGHT_GPU_MEMORY_POOL is '", setting, "'; set it to 0 or 1"));
    }
    int supported = 0;
    check(cudaDeviceGetAttribute(&supported, cudaDevAttrMemoryPoolsSupported, 0), "starting up");
    return supported != 0;
  }();
  return uses;
}

cudaMemPool_t memory_pool() {
  cudaMemPool_t pool = nullptr;
  check(cudaDeviceGetMemPool(&pool, 0), "measuring memory");
  return pool;
}

}  // namespace

void* DeviceMemory::reserve(std::size_t bytes) {
  if (!uses_pool()) return unpooled::reserve(bytes);
  void* data = nullptr;
  check(cudaMallocAsync(&data, bytes, cudaStreamPerThread), "allocating");
  return data;
}

void DeviceMemory::release(void* data) {
  if (!uses_pool()) return unpooled::release(data);
  const DeviceScope device;
  cudaFreeAsync(data, cudaStreamPerThread);
  cudaStreamSynchronize(cudaStreamPerThread);  // Hands the memory back to the driver.
}

std::shared_ptr<void> DeviceMemory::retain() {
  if (!uses_pool()) return nullptr;
  cudaMemPool_t pool = memory_pool();
  std::uint64_t previous = 0;
  check(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &previous), "starting up");
  std::uint64_t all = std::numeric_limits<std::uint64_t>::max();
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &all), "starting up");
  return {pool, [previous](cudaMemPool_t retaining) mutable {
            cudaMemPoolSetAttribute(retaining, cudaMemPoolAttrReleaseThreshold, &previous);
            cudaMemPoolTrimTo(retaining, previous);
          }};
}

std::int64_t peak_bytes() {
  if (!uses_pool()) return unpooled::peak_bytes();
  const DeviceScope device;
  std::uint64_t bytes = 0;
  check(cudaMemPoolGetAttribute(memory_pool(), cudaMemPoolAttrReservedMemHigh, &bytes), "measuring memory");
  return static_cast<std::int64_t>(bytes);
}

void reset_peak_bytes() {
  if (!uses_pool()) return unpooled::reset_peak_bytes();
  const DeviceScope device;
  std::uint64_t zero = 0;
  check(cudaMemPoolSetAttribute(memory_pool(), cudaMemPoolAttrReservedMemHigh, &zero), "measuring memory");
}

}  // namespace halfweight::gpu
