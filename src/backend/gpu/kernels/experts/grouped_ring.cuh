// What the grouped kernel's producer tells its consumers, besides what the flat kernel's ring holds.
#pragma once

#include "backend/gpu/kernels/experts/grouped_gemm.h"
#include "backend/gpu/kernels/gemm/flat_ring.cuh"

namespace halfweight::gpu::grouped {

/// A block's consecutive items in one band.
struct alignas(16) Run {
  Chunk chunk;
  /// The band within the chunk's expert.
  int band;
  std::int16_t items;
  /// How many other splits send their sums to this one, or -1 if it sends its own.
  std::int16_t senders;
};

struct Control {
  flat::RingControl ring;
  /// For each stage, the run that starts with its item. It is there once the stage is full.
  Run runs[flat::kMaxStages];
  /// All items of the block.
  int items;
};

/// Returns a group's row of tiles in the stack. A group past the end of its expert repeats the last row.
template <typename K>
__device__ int tile_row_of(const Work& args, const Run& run, int group) {
  return (run.chunk.expert * args.expert_tile_rows) + min((run.band * K::kGroups) + group, args.expert_tile_rows - 1);
}

/// Loads eight bytes that an earlier kernel of the step wrote.
template <typename T>
__device__ T load_routed(const T* from) {
  static_assert(sizeof(T) == sizeof(uint2));
  const uint2 words = load_result(reinterpret_cast<const uint2*>(from));
  T value;
  memcpy(&value, &words, sizeof(T));
  return value;
}

/// A chunk's rows are copied and multiplied in multiples of this.
template <typename K>
inline constexpr int kRowStep = std::min(K::kTokens, kChunkStep);

}  // namespace halfweight::gpu::grouped
