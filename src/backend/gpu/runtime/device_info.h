// The kernels come in three sets, of which a process uses one. docs/hardware.md says what each holds.
#pragma once

#include <cstdint>

// A bit for each `KernelSet`.
#ifndef HALFWEIGHT_BUILT_KERNEL_SETS
#define HALFWEIGHT_BUILT_KERNEL_SETS 0b111
#endif

namespace halfweight::gpu {

/// Whatever can run one of them can run those after it.
enum class KernelSet : std::uint8_t {
  /// `wgmma`, bulk copies, clusters and dependent launch.
  kHopper,
  /// `mma.sync` and `cp.async`.
  kAmpere,
  /// Neither tensor cores nor PTX, so that HIP compiles them too.
  kPortable,
};

/// Whether the build has the target's kernels. The CMake option HALFWEIGHT_KERNELS can leave some out.
constexpr bool is_built(KernelSet target) {
  return ((HALFWEIGHT_BUILT_KERNEL_SETS >> static_cast<int>(target)) & 1) != 0;
}

/// That of the first visible GPU, unless `HALFWEIGHT_GPU_KERNELS` names a later one.
KernelSet current_kernel_set();

/// Calls `body.template operator()<current_kernel_set()>()`.
template <KernelSet T = KernelSet::kHopper, typename Body>
void with_kernel_set(const Body& body) {
  if constexpr (is_built(T)) {
    if (current_kernel_set() == T) return body.template operator()<T>();
  }
  if constexpr (T != KernelSet::kPortable) with_kernel_set<static_cast<KernelSet>(static_cast<int>(T) + 1)>(body);
}

}  // namespace halfweight::gpu
