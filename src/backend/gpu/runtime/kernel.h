#pragma once

#include "backend/gpu/runtime/context.h"
#include "backend/gpu/runtime/cuda.h"

namespace halfweight::gpu {

struct Grid {
  dim3 blocks;
  int threads = 0;
  std::size_t shared_bytes = 0;
  /// Hopper only. Blocks in a cluster, along x.
  unsigned cluster = 1;
  /// Hopper only. All blocks start together, once the kernels before have ended, and so may wait for each other.
  bool cooperative = false;
};

/// Launches a kernel that has one parameter. It may use all the shared memory that the stream's `DeviceInfo` names.
void launch_kernel(const void* function, const Grid& grid, Stream stream, const void* parameter);

/// Names the type of a kernel's parameter, inside `decltype`.
template <typename Parameter>
Parameter parameter_of(void (*function)(Parameter));

}  // namespace halfweight::gpu
