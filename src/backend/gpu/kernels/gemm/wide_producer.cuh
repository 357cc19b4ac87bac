// The warps of the wide kernel that fill its rings.
#pragma once

#include "backend/gpu/kernels/gemm/decoder.cuh"
#include "backend/gpu/kernels/gemm/wide_ring.cuh"
#include "backend/gpu/runtime/tensor_map.h"

namespace halfweight::gpu::wide {

/// Returns once the other block has released the last box too, after which that block leaves this one alone.
__device__ inline void fetch_x(const Arguments& args, Ring boxes, Items items) {
  if (lane_index() > 0) return;
  prefetch_map(args.x);
  const int token = first_token(args) + (own_rank() * args.schedule.chunk_tokens / kWideBlocks);
  const int band_words = format::kWords * args.schedule.items_per_band;
  int word = format::kWords * items.first % band_words;
  await_inputs();
#pragma unroll 1
  for (int left = format::kWords * items.count(); left > 0; --left, boxes.advance()) {
    boxes.await_empty();
    arrive_expecting(boxes.full(), args.boxes.bytes);
    copy_box_to_pair(boxes.data() + (own_rank() * args.boxes.bytes / kWideBlocks), args.x,
                     {word * kBoxColumns, token, 0}, boxes.full());
    if (++word == band_words) word = 0;
  }
#pragma unroll 1
  for (int i = 0; i < args.boxes.count; ++i, boxes.advance()) boxes.await_empty();
}

/// Whether warps of their own, the *scanners*, find a bitmap's pivots. That is a chain of shuffles, each of which waits
/// behind the tensor cores' reads of shared memory, and a consumer has no time for it.
template <typename D>
inline constexpr bool kHasScanners = is_bitmap(D::kCodec);

/// In its part of a stage, a tile lies after the pivots of its strips' lanes.
template <typename D>
inline constexpr int kPivotBytes = kHasScanners<D> ? kTileThreads * sizeof(uint2) : 0;

__device__ inline uint2& pivots_in(u32 part, int strip) {
  return shared_at<uint2>(part + (((strip * kWarpSize) + lane_index()) * sizeof(uint2)));
}

/// The lanes look up a round of items at once, a tile each, and then take turns to request them.
template <typename D>
__device__ void fetch_tiles(const Arguments& args, Ring tiles, Items items) {
  constexpr int kRound = kWarpSize / kGroups;
  const int columns = args.schedule.items_per_band;
  const int group = lane_index() % kGroups;
#pragma unroll 1
  for (int first = items.first; first < items.last; first += kRound) {
    const int item = min(first + (lane_index() / kGroups), items.last - 1);
    const int tile = (own_tile_row(args, item / columns, group) * columns) + (item % columns);
    const u32 start = args.matrix.starts[tile];
    const u32 bytes = (args.matrix.starts[tile + 1] - start) * format::kTileAlignment;
#pragma unroll 1
    for (int turn = 0; turn < min(kRound, items.last - first); ++turn, tiles.advance()) {
      tiles.await_empty();
      if (lane_index() / kGroups == turn) {
        const u32 barrier = kHasScanners<D> ? tiles.landed() : tiles.full();
        arrive_expecting(barrier, bytes);
        stream_bulk(tiles.part(group) + kPivotBytes<D>, args.matrix.tile(start), bytes, barrier);
      }
      sync_warp();
    }
  }
}

/// Finds the pivots of one warpgroup's tiles. Four scans side by side take little longer than one.
template <typename D>
__device__ void scan_tiles(Ring tiles, Items items, int group) {
#pragma unroll 1
  for (int left = items.count(); left > 0; --left, tiles.advance()) {
    tiles.await_landed();
    uint2 pivots[format::kStrips];
#pragma unroll
    for (int strip = 0; strip < format::kStrips; ++strip) {
      pivots[strip] = typename D::Decoder(tiles.part(group) + kPivotBytes<D>, strip, 0, {}).pivots();
    }
#pragma unroll
    for (int strip = 0; strip < format::kStrips; ++strip) pivots_in(tiles.part(group), strip) = pivots[strip];
    sync_warp();
    if (lane_index() == 0) arrive(tiles.full());
  }
}

}  // namespace halfweight::gpu::wide
