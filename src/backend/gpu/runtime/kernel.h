#pragma once

#include <cstddef>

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

/// A loaded kernel with one parameter. It may have all the shared memory that `DeviceInfo` names.
class Kernel {
 public:
  explicit Kernel(const void* function);
  void launch(const Grid& grid, cudaStream_t stream, const void* parameter) const;

 private:
  const void* function_;
  /// Whether it takes part in dependent launch.
  bool overlaps_ = false;
};

/// For `decltype`.
template <typename Parameter>
Parameter parameter_of(void (*function)(Parameter));

}  // namespace halfweight::gpu
