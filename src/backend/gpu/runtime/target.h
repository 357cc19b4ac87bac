// The kernels come in three sets, of which a process uses one. docs/hardware.md says what each holds.
#pragma once

#include <cstdint>

// A bit for each `Target`.
#ifndef HALFWEIGHT_BUILT_TARGETS
#define HALFWEIGHT_BUILT_TARGETS 0b111
#endif

namespace halfweight::gpu {

/// Whatever can run one of them can run those after it.
enum class Target : std::uint8_t {
  /// `wgmma`, bulk copies, clusters and dependent launch.
  kHopper,
  /// `mma.sync` and `cp.async`.
  kAmpere,
  /// Neither tensor cores nor PTX, so that HIP compiles them too.
  kPortable,
};

/// Whether the build has the target's kernels. The CMake option HALFWEIGHT_KERNELS can leave some out.
constexpr bool is_built(Target target) { return ((HALFWEIGHT_BUILT_TARGETS >> static_cast<int>(target)) & 1) != 0; }

/// That of the first visible GPU, unless `HALFWEIGHT_GPU_KERNELS` names a later one.
Target current_target();

/// Calls `body.template operator()<current_target()>()`.
template <Target T = Target::kHopper, typename Body>
void with_target(const Body& body) {
  if constexpr (is_built(T)) {
    if (current_target() == T) return body.template operator()<T>();
  }
  if constexpr (T != Target::kPortable) with_target<static_cast<Target>(static_cast<int>(T) + 1)>(body);
}

}  // namespace halfweight::gpu
