// Device memory comes from CUDA's pool, which packs allocations tightly, where cudaMalloc would round each matrix up to
// 2 MiB.
#include <cstdint>
#include <limits>

#include "backend/gpu/gpu.h"
#include "backend/gpu/runtime/cuda.h"

namespace halfweight::gpu {
namespace {

cudaMemPool_t memory_pool() {
  cudaMemPool_t pool = nullptr;
  check(cudaDeviceGetMemPool(&pool, 0), "measuring memory");
  return pool;
}

}  // namespace

void* DeviceMemory::reserve(std::size_t bytes) {
  void* data = nullptr;
  check(cudaMallocAsync(&data, bytes, cudaStreamPerThread), "allocating");
  return data;
}

void DeviceMemory::release(void* data) {
  const DeviceScope device;
  cudaFreeAsync(data, cudaStreamPerThread);
  cudaStreamSynchronize(cudaStreamPerThread);  // Hands the memory back to the driver.
}

std::shared_ptr<void> DeviceMemory::retain() {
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
  const DeviceScope device;
  std::uint64_t bytes = 0;
  check(cudaMemPoolGetAttribute(memory_pool(), cudaMemPoolAttrReservedMemHigh, &bytes), "measuring memory");
  return static_cast<std::int64_t>(bytes);
}

void reset_peak_bytes() {
  const DeviceScope device;
  std::uint64_t zero = 0;
  check(cudaMemPoolSetAttribute(memory_pool(), cudaMemPoolAttrReservedMemHigh, &zero), "measuring memory");
}

}  // namespace halfweight::gpu
