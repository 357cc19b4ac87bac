// Fuses a step's launches into the persistent kernel. It only computes addresses and sizes, and so needs no GPU.
#pragma once

#include "backend/gpu/exec/launches.h"
#include "backend/gpu/kernels/persistent/persistent.h"

namespace halfweight::gpu {

/// The arena is the device memory through which the tasks of a persistent kernel pass their results to each other.
inline constexpr std::size_t kArenaBytes = std::size_t{16} << 20U;

struct PersistentLaunch {
  std::unique_ptr<persistent::Arguments> args;
  /// The mean size of the first matrix's tiles.
  int mean_tile = 0;
  /// This much of the arena's start must be filled with empty mailboxes before the launch. It includes the parts
  /// of the kernels that follow, up to the next one that clears any.
  std::size_t arena_bytes = 0;
};

using FusedLaunch = std::variant<Launch, PersistentLaunch>;

/// Makes each GEMM that suits the kernel a task, together with the norm or attention before it, and joins consecutive
/// tasks into one launch. Everything else passes through in order. The step's shape must be `persistent`.
std::vector<FusedLaunch> fuse(std::vector<Launch> launches, const persistent::ModelKernel& kernel,
                              const DeviceInfo& device, std::byte* arena);

}  // namespace halfweight::gpu
