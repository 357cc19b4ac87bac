// Dependent launch: a kernel may start while the ones before it in the stream still run.
//
// Every kernel launched here calls `await_inputs` in at least one thread of each block that has work, before it touches
// anything that an earlier kernel of the step reads or writes. Weights and the step's uploaded tables may be read
// before that, and so may the cache entries of earlier steps: a step's last kernel releases only after it has awaited,
// and prefill attention never releases.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <cstddef>

#include "backend/gpu/runtime/cuda.h"
#include "backend/gpu/runtime/device.h"

namespace halfweight::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

/// Lets the next kernel start once every block has called this or ended.
__device__ inline void release_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

/// Waits until the previous kernel has ended and its writes are visible.
__device__ inline void await_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

struct Grid {
  dim3 blocks;
  int threads = 0;
  std::size_t shared_bytes = 0;
  /// Blocks in a cluster, along x.
  unsigned cluster = 1;
  /// All blocks start together, once the kernels before have ended, and so may wait for each other.
  bool cooperative = false;
};

template <auto Kernel, typename Arguments>
void launch(const Grid& grid, cudaStream_t stream, const Arguments& arguments) {
  [[maybe_unused]] static const bool configured = (configure_kernel(reinterpret_cast<const void*>(Kernel)), true);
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
  check(cudaLaunchKernelEx(&config, Kernel, arguments), "launching a kernel");
}

}  // namespace halfweight::gpu
