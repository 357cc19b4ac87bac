#include "backend/gpu/runtime/kernel.h"

#include <array>

#include "backend/gpu/runtime/device_info.h"

namespace halfweight::gpu {

Kernel::Kernel(const void* function) : function_(function) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, function), "loading a kernel");
#ifndef HALFWEIGHT_HIP  // On AMD a kernel has all shared memory without asking.
  const int dynamic_bytes = device_info().shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes), "loading a kernel");
  // Code for an earlier GPU does not await its inputs.
  overlaps_ = current_kernel_set() == KernelSet::kHopper && attributes.ptxVersion >= 90;
  if (current_kernel_set() == KernelSet::kPortable) return;  // Its loads go through L1.
  // With one carve-out for all, kernels can share an SM.
  check(cudaFuncSetAttribute(function, cudaFuncAttributePreferredSharedMemoryCarveout, 100), "loading a kernel");
#endif
}

void Kernel::launch(const Grid& grid, cudaStream_t stream, const void* parameter) const {
  void* parameters = const_cast<void*>(parameter);
  if (!overlaps_) {
    return check(cudaLaunchKernel(function_, grid.blocks, dim3(grid.threads), &parameters, grid.shared_bytes, stream),
                 "launching a kernel");
  }
#ifndef HALFWEIGHT_HIP
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  if (grid.cooperative) attributes[0] = {.id = cudaLaunchAttributeCooperative, .val = {.cooperative = 1}};
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {.x = grid.cluster, .y = 1, .z = 1};
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = grid.cluster > 1 ? 2U : 1U};
  check(cudaLaunchKernelExC(&config, function_, &parameters), "launching a kernel");
#endif
}

}  // namespace halfweight::gpu
