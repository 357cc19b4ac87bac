// The FP8 kernel's shared memory, its ring of stages, and the producer that fills them.
#pragma once

#include "backend/gpu/kernels/common/ptx/box_store.cuh"
#include "backend/gpu/kernels/common/ptx/operand.cuh"
#include "backend/gpu/kernels/fp8_gemm/fp8_gemm.h"
#include "backend/gpu/kernels/sync/barrier.cuh"

namespace halfweight::gpu::fp8 {

inline constexpr int kConsumerWarps = kBlockGroups * format::kStrips;
inline constexpr int kHopperSharedBytes = 227 * 1024;

struct Arguments : Problem {
  /// The epilogue's output, or the sums.
  CUtensorMap out;
};

/// What a warpgroup's epilogue applies to its sums.
struct Factors {
  Half token_scales[kChunkTokens.back()];
  float row_scales[format::kTileRows];
  float bias[format::kTileRows];
};

/// The shared memory in which a warpgroup lays out its output for bulk copies.
inline constexpr int kStagingBytes = 16 * 1024;

template <int Tokens>
struct Shared {
  static constexpr int kXBytes = Tokens * format::kTileColumns;
  static constexpr int kTileRoom = format::grouped_tile_bytes(
      format::LevelType::kFp8,
      {Tokens <= kMostGroupedTokens ? format::GroupFields::kLowParts : format::GroupFields::kNone, 1});
  static constexpr int kStages = (kHopperSharedBytes - (kBlockGroups * (kStagingBytes + sizeof(Factors)))) /
                                 (kXBytes + (kBlockGroups * kTileRoom) + (2 * kBarrierBytes));

  // These two start at multiples of `kSwizzleGroupBytes`.
  std::uint8_t x[kStages][kXBytes];
  std::uint8_t staging[kBlockGroups][kStagingBytes];
  std::uint8_t tiles[kStages][kBlockGroups][kTileRoom];
  Factors factors[kBlockGroups];
  u64 full[kStages];
  u64 empty[kStages];
};

__device__ inline int block_rank() { return static_cast<int>(blockIdx.x % kClusterBlocks); }

template <typename Visit>
__device__ __forceinline__ void for_own_segments(const Arguments& args, const Visit& visit) {
  for_each_segment(args.schedule, blockIdx.x / kClusterBlocks, gridDim.x / kClusterBlocks, visit);
}

/// The row of tiles that one of this block's warpgroups has in a band. It may lie past the matrix.
__device__ inline int tile_row_of(int band, int group) {
  return (((band * kClusterBlocks) + block_rank()) * kBlockGroups) + group;
}
/// A warpgroup past the matrix multiplies its last row of tiles again, and nobody reads the result.
__device__ inline int within_matrix(const Weights& weights, int tile_row) {
  return min(tile_row, (weights.rows - 1) / format::kTileRows);
}

/// A place in the ring.
template <int Tokens>
class Ring {
  using S = Shared<Tokens>;

 public:
  __device__ explicit Ring(S& shared) : base_(shared_address(&shared)) {}

  __device__ u32 x() const { return base_ + offsetof(S, x) + (stage_ * S::kXBytes); }
  __device__ u32 tile(int group) const {
    return base_ + offsetof(S, tiles) + (((stage_ * kBlockGroups) + group) * S::kTileRoom);
  }
  __device__ u32 full() const { return base_ + offsetof(S, full) + (stage_ * kBarrierBytes); }
  __device__ u32 empty() const { return base_ + offsetof(S, empty) + (stage_ * kBarrierBytes); }
  __device__ u32 parity() const { return parity_; }

  __device__ void advance() {
    if (++stage_ == S::kStages) stage_ = 0, parity_ ^= 1U;
  }

 private:
  u32 base_;
  u32 stage_ = 0;
  u32 parity_ = 0;
};

/// One thread of each block runs this. It fetches the block's tiles, and half of x for both blocks.
template <int Tokens>
__device__ __forceinline__ void produce(const Arguments& args, Shared<Tokens>& shared) {
  constexpr int kStages = Shared<Tokens>::kStages;
  constexpr int kXBytes = Shared<Tokens>::kXBytes;
  const u32 bytes = args.weights.tile_bytes();
  const u32 half = block_rank() * (kXBytes / kClusterBlocks);
  Ring<Tokens> ring(shared);
  bool is_first = true;
  for_own_segments(args, [&](const Segment& segment) {
    const auto first_tile = [&](int group) {
      const int tile_row = within_matrix(args.weights, tile_row_of(segment.band, group));
      return row_at(args.weights.tiles, (tile_row * args.schedule.items_per_band) + segment.first_tile_column, bytes);
    };
    const std::uint8_t* tiles[] = {first_tile(0), first_tile(1)};
    if (is_first) {
      for (const std::uint8_t* tile : tiles) prefetch_bulk(tile, min(segment.items, args.trial[0]) * bytes);
      prefetch_map(args.out);
      await_inputs();
      is_first = false;
    }
    const std::uint8_t* x = args.x.levels + half;
    x += Input::offset(args.tokens, segment.first_tile_column, segment.chunk * Tokens);
#pragma unroll 1
    for (int left = segment.items; left > 0; --left, ring.advance()) {
      await_phase(ring.empty(), ring.parity() ^ 1U);
      arrive_expecting(ring.full(), kXBytes + (kBlockGroups * bytes));
#pragma unroll
      for (int group = 0; group < kBlockGroups; ++group) {
        if (args.schedule.chunks <= args.trial[1]) {
          stream_bulk(ring.tile(group), tiles[group], bytes, ring.full());
        } else {
          fetch_bulk(ring.tile(group), tiles[group], bytes, ring.full());
        }
        if (args.trial[2] > 0 && left > args.trial[2]) prefetch_bulk(tiles[group] + (args.trial[2] * bytes), bytes);
        tiles[group] += bytes;
      }
      fetch_bulk_to_pair(ring.x() + half, x, kXBytes / kClusterBlocks, ring.full());
      x += Input::offset(args.tokens, 1, 0);
    }
  });
  // The block must outlive the other block's arrivals at its barriers.
#pragma unroll 1
  for (int i = 0; i < kStages; ++i, ring.advance()) await_phase(ring.empty(), ring.parity() ^ 1U);
}

}  // namespace halfweight::gpu::fp8
