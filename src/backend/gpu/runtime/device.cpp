#include "backend/gpu/runtime/device.h"

#include "backend/gpu/gpu.h"
#include "backend/gpu/runtime/cuda.h"
#include "base/text.h"

namespace halfweight::gpu {
namespace {

/// The pool that `DeviceMemory` draws on.
cudaMemPool_t memory_pool() {
  cudaMemPool_t pool = nullptr;
  check(cudaDeviceGetMemPool(&pool, 0), "measuring memory");
  return pool;
}

}  // namespace

std::string obstacle() {
  cudaDeviceProp properties{};
  if (const cudaError_t status = cudaGetDeviceProperties(&properties, 0); status != cudaSuccess) {
    cudaGetLastError();
    return text("CUDA finds no usable GPU (", cudaGetErrorString(status), "); check the NVIDIA driver");
  }
  if (properties.major == 9) return {};
  return text(properties.name, " has compute capability ", properties.major, ".", properties.minor,
              "; choose a Hopper GPU (9.0) with CUDA_VISIBLE_DEVICES");
}

const DeviceInfo& device_info() {
  static const DeviceInfo info = [] {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, 0), "starting up");
    return DeviceInfo{.name = properties.name,
                      .multiprocessors = properties.multiProcessorCount,
                      .shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin)};
  }();
  return info;
}

std::int64_t free_device_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "starting up");
  return static_cast<std::int64_t>(free);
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

void configure_kernel(const void* kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  const int dynamic_bytes = device_info().shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes), "loading a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
        "loading a kernel");
}

}  // namespace halfweight::gpu
