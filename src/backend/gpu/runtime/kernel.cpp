// Sets kernels up and launches them.
#include <array>

#include "backend/gpu/runtime/context.h"
#include "backend/gpu/runtime/loaded_kernels.h"

namespace halfweight::gpu {

bool LoadedKernels::overlaps(const void* function) {
  const std::scoped_lock lock(mutex_);
  const auto found = overlaps_.find(function);
  return (found != overlaps_.end() ? found : overlaps_.emplace(function, set_up(function)).first)->second;
}

bool LoadedKernels::set_up(const void* function) const {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, function), "loading a kernel");
#ifdef HALFWEIGHT_HIP
  return false;  // On AMD a kernel has all shared memory without asking.
#else
  const auto set = [&](cudaFuncAttribute attribute, int value) {
    check(cudaFuncSetAttribute(function, attribute, value), "loading a kernel");
  };
  const auto static_bytes = static_cast<int>(attributes.sharedSizeBytes);
  set(cudaFuncAttributeMaxDynamicSharedMemorySize, device_.shared_bytes - static_bytes);
  // Kernels can share an SM only if they divide its memory alike. The portable ones need some of it as L1 cache.
  if (device_.kernel_set != KernelSet::kPortable) set(cudaFuncAttributePreferredSharedMemoryCarveout, 100);
  // Code that was compiled for an earlier GPU does not await its inputs.
  return device_.kernel_set == KernelSet::kHopper && attributes.ptxVersion >= 90;
#endif
}

void launch_kernel(const void* function, const Grid& grid, Stream stream, const void* parameter) {
  void* parameters = const_cast<void*>(parameter);
  if (!stream.context->kernels().overlaps(function)) {
    return check(cudaLaunchKernel(function, grid.blocks, dim3(grid.threads), &parameters, grid.shared_bytes, stream),
                 "launching a kernel");
  }
#ifndef HALFWEIGHT_HIP
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {.x = grid.cluster, .y = 1, .z = 1};
  if (grid.cooperative)
    attributes[grid.starts_early ? 1 : 0] = {.id = cudaLaunchAttributeCooperative, .val = {.cooperative = 1}};
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = grid.cluster > 1 || grid.starts_early ? 2U : 1U};
  check(cudaLaunchKernelExC(&config, function, &parameters), "launching a kernel");
#endif
}

}  // namespace halfweight::gpu
