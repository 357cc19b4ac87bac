// Hopper's GEMM for many tokens. `choose_tile`, `schedule_flat` and `launch_flat` lead here.
#pragma once

#include "backend/gpu/kernels/gemm/flat_gemm.h"

namespace halfweight::gpu {

/// The blocks of a cluster, which share a band's rows and each copy of x.
inline constexpr int kWideBlocks = 2;
/// What a cluster accumulates at most. A chunk may have any multiple of `kWideStep` tokens from `kWideLeastTokens` on.
inline constexpr FlatTile kWideTile{.tokens = 256, .groups = 4, .is_wide = true};
inline constexpr int kWideStep = 16;
inline constexpr int kWideLeastTokens = 144;

/// Chooses the width of the chunks, and the splits.
StreamK schedule_wide(const DeviceInfo& device, const MatrixShape& matrix, int tokens);

/// How many chunks the GPU works on at once. It finishes such a batch of chunks before it starts the next, so that only
/// their part of x needs to stay in L2.
int chunks_at_once(const DeviceInfo& device, const StreamK& schedule);

}  // namespace halfweight::gpu
