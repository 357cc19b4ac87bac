// The kernels come in three sets, of which a process uses one. docs/hardware.md says what each holds.
#pragma once

#include <cstdint>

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

#ifdef HALFWEIGHT_HIP
inline constexpr bool kOnlyPortable = true;
#else
inline constexpr bool kOnlyPortable = false;
#endif

/// That of the first visible GPU, unless `HALFWEIGHT_GPU_KERNELS` names a later one.
Target current_target();

/// Calls `body.template operator()<current_target()>()`.
template <typename Body>
void with_target(const Body& body) {
  if constexpr (!kOnlyPortable) {
    if (current_target() == Target::kHopper) return body.template operator()<Target::kHopper>();
    if (current_target() == Target::kAmpere) return body.template operator()<Target::kAmpere>();
  }
  body.template operator()<Target::kPortable>();
}

}  // namespace halfweight::gpu
