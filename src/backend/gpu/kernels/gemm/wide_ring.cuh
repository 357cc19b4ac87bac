// What the wide kernel's warps share: its arguments, a block's share of the work, and the rings in shared memory.
#pragma once

#include "backend/gpu/kernels/common/ptx/bulk.cuh"
#include "backend/gpu/kernels/common/ptx/operand.cuh"
#include "backend/gpu/kernels/gemm/flat_ring.cuh"
#include "backend/gpu/kernels/gemm/wide_gemm.h"
#include "backend/gpu/kernels/sync/barrier.cuh"

namespace halfweight::gpu::wide {

/// A block's consumer warpgroups, and their warps.
inline constexpr int kGroups = kWideTile.groups / kWideBlocks;
inline constexpr int kConsumerWarps = kGroups * format::kStrips;
inline constexpr int kConsumerThreads = kConsumerWarps * kWarpSize;
inline constexpr int kMaxStages = 8;
inline constexpr int kBandRows = kWideTile.groups * format::kTileRows;
/// The named barriers: one for the epilogue, and one for the turns of each consumer warpgroup.
inline constexpr int kEpilogueBarrier = 1;
inline constexpr int kTurnBarriers = 2;

/// Whether the codec has a kernel for each width of chunk. That spares its loop all choice among `wgmma`s, but takes
/// long to build, so only the codecs of the most usual models do.
constexpr bool has_every_width(format::Codec codec, DType dtype) {
  return dtype == DType::kBFloat16 && (is_12_bit(codec) || codec == format::Codec{.values = format::ValueCode::kInt4});
}

/// The size of a ring.
struct Stages {
  int count = 0;
  int bytes = 0;

  [[nodiscard]] HALFWEIGHT_SHARED int total_bytes() const { return count * bytes; }
};

struct Arguments : flat::Work {
  /// Its boxes have half of a chunk's tokens.
  CUtensorMap x;
  /// The epilogue's output, or else bfloat16 partial sums. Its boxes have all of a chunk's tokens.
  CUtensorMap results;
  Stages boxes;
  /// A stage has a tile for each consumer warpgroup.
  Stages tiles;
};

/// A split's items.
struct Items {
  int first;
  int last;

  __device__ int count() const { return last - first; }
};

/// A cluster takes the place of the flat kernel's block.
struct Cluster {
  static constexpr int kGroups = kWideTile.groups;
};

// The grid is [batch of chunks][split, last first][chunk of the batch][block of the cluster].

__device__ inline int own_rank() { return static_cast<int>(blockIdx.x % kWideBlocks); }
__device__ inline int own_chunk() { return static_cast<int>(((blockIdx.z * gridDim.x) + blockIdx.x) / kWideBlocks); }
using flat::own_split;

__device__ inline int first_token(const Arguments& args) { return own_chunk() * args.schedule.chunk_tokens; }
__device__ inline int own_tokens(const Arguments& args) {
  return min(args.schedule.chunk_tokens, args.tokens - first_token(args));
}

/// The row of tiles that one of this block's warpgroups takes of a band.
__device__ inline int own_tile_row(const Arguments& args, int band, int group) {
  return flat::tile_row_of<Cluster>(args, band, (own_rank() * kGroups) + group);
}

/// Whether a segment's results are 16-bit values, which pass through the two boxes of its last item.
__device__ inline bool stages_results(const Arguments& args, bool starts_band) {
  return args.epilogue.out != nullptr ? starts_band : args.schedule.sum_type == DType::kBFloat16;
}

struct RingBarriers {
  /// The producer and its copies arrive at `full`, and the consumer warps at `empty`.
  u64 full[kMaxStages];
  u64 empty[kMaxStages];
  /// Only where scanners prepare the tiles: the copies then arrive here, and the scanners at `full`.
  u64 landed[kMaxStages];

  __device__ void init(int stage, int producers, int consumers) {
    init_barrier(shared_address(&full[stage]), producers);
    init_barrier(shared_address(&empty[stage]), consumers);
  }
};

/// One warp's position in a ring of stages of one size.
class Ring {
 public:
  __device__ Ring(const Stages& stages, u32 memory, u32 barriers)
      : stages_(stages), memory_(memory), barriers_(barriers) {}

  __device__ u32 data() const { return memory_ + (stage_ * stages_.bytes); }
  /// A warpgroup's part of a stage of tiles.
  __device__ u32 part(int group) const { return data() + (group * (stages_.bytes / kGroups)); }
  __device__ u32 full() const { return barriers_ + (stage_ * kBarrierBytes); }
  __device__ u32 empty() const { return full() + (kMaxStages * kBarrierBytes); }
  __device__ u32 landed() const { return empty() + (kMaxStages * kBarrierBytes); }

  // The warp that fetches x keeps a deadline on the first two.
  __device__ void await_landed() const { await_phase_watched(landed(), parity_); }
  __device__ void await_full() const { await_phase_watched(full(), parity_); }
  __device__ bool is_full() const { return has_phase_ended(full(), parity_); }
  __device__ void await_empty() const { await_phase(empty(), parity_ ^ 1U); }

  __device__ void advance(bool moves = true) {
    stage_ += moves ? 1 : 0;
    if (stage_ == stages_.count) stage_ = 0, parity_ ^= 1U;
  }

 private:
  Stages stages_;
  u32 memory_;
  u32 barriers_;
  int stage_ = 0;
  u32 parity_ = 0;
};

}  // namespace halfweight::gpu::wide
