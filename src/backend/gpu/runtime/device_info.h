// A GPU as plain data, from which tiles and splits are chosen. Tests of those choices make one up.
#pragma once

#include <cstdint>
#include <string>

// A bit for each `KernelSet` that is built.
#ifndef HALFWEIGHT_BUILT_KERNEL_SETS
#define HALFWEIGHT_BUILT_KERNEL_SETS 0b111
#endif

namespace halfweight::gpu {

/// The kernels come in three sets, which docs/kernels.md describes. A GPU that runs one also runs those after it.
enum class KernelSet : std::uint8_t {
  /// Uses `wgmma`, bulk copies, clusters and dependent launch.
  kHopper,
  /// Uses `mma.sync` and `cp.async`.
  kAmpere,
  /// Uses neither tensor cores nor PTX, so that HIP compiles it too.
  kPortable,
};

struct DeviceInfo {
  /// The GPU's name, followed by the kernel set if `HALFWEIGHT_GPU_KERNELS` chose another than the GPU's own.
  std::string name;
  KernelSet kernel_set = KernelSet::kHopper;
  int multiprocessors = 0;
  /// The most shared memory that a block may use: what this GPU offers, or less if the kernel set is for smaller ones.
  int shared_bytes = 0;
};

/// Whether the build has the set. The CMake option HALFWEIGHT_KERNELS can leave some out.
constexpr bool is_built(KernelSet set) { return ((HALFWEIGHT_BUILT_KERNEL_SETS >> static_cast<int>(set)) & 1) != 0; }

}  // namespace halfweight::gpu
