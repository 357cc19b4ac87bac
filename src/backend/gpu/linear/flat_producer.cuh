// The flat kernel's producer warp, which keeps the ring full.
#pragma once

#include "backend/gpu/linear/flat_ring.cuh"

namespace halfweight::gpu::flat {

/// One producer lane's part of an item: one tile, and in a leading lane the boxes of x.
template <typename K>
struct Fetch {
  u32 start = 0;
  u32 end = 0;
  int column = 0;

  __device__ Fetch(const Arguments& args, int item, int last, int group) {
    const int tile_column = item % args.split.items_per_band;
    const int tile_row = tile_row_of<K>(args, item / args.split.items_per_band, group);
    column = tile_column * format::kTileColumns;
    if (item >= last) return;
    const u32* starts = args.matrix.starts + (tile_row * args.matrix.tiles_per_row) + tile_column;
    start = starts[0];
    end = starts[1];
  }

  __device__ void weights(const Arguments& args, const Ring<K>& ring, int group) const {
    const u32 bytes = (end - start) * format::kTileAlignment;
    arrive_expecting(ring.full(), bytes + (group > 0 ? 0 : (K::kOverlaps ? K::kBoxBytes : K::kXBytes)));
    const std::uint8_t* from = args.matrix.tiles + (u64{start} * format::kTileAlignment);
    if (!is_paired<K>(args)) return stream_bulk(ring.tile(group), from, bytes, ring.full());
    if (group % 2 == own_chunk() % 2) stream_bulk_to_pair(ring.tile(group), from, bytes, ring.full());
  }

  __device__ void input(const Arguments& args, const Ring<K>& ring, int word) const {
    if (K::kOverlaps && word > 0) arrive_expecting(ring.full(word), K::kBoxBytes);
    copy_box(ring.x() + (word * K::kBoxBytes), args.x, {column + (word * kBoxColumns), own_chunk() * K::kTokens, 0},
             ring.full(word));
  }
};

/// The lanes look up several items at once, one round ahead, and then take turns to issue them.
template <typename K>
__device__ void produce(const Arguments& args, Ring<K> ring, int first, int last) {
  constexpr int kRound = kWarpSize / K::kGroups;
  const int group = lane_index() % K::kGroups;
  const int turn = lane_index() / K::kGroups;
  const int early = min(kEarlyStages, last - first);
  if (lane_index() == 0) prefetch_map(args.x);

  const Fetch<K> opening(args, first + turn, last, group);
  Fetch<K> next(args, first + early + turn, last, group);
  Ring<K> own = ring;
  own.advance(turn);
  if (turn < early) opening.weights(args, own, group);
  __syncwarp();
  await_inputs();
  if (turn < early && group == 0) opening.input(args, own, 0), opening.input(args, own, 1);
  __syncwarp();
  ring.advance(early);

  for (int round = first + early; round < last; round += kRound) {
    const Fetch<K> fetch = next;
    next = Fetch<K>(args, round + kRound + turn, last, group);
#pragma unroll 1
    for (int i = 0; i < min(kRound, last - round); ++i) {
      await_phase(ring.empty(), ring.parity() ^ 1U);
      const bool leads = turn == i && group == 0;
      if (leads) fetch.input(args, ring, 0);
      if (leads && !K::kOverlaps) fetch.input(args, ring, 1);
      if (turn == i) fetch.weights(args, ring, group);
      if constexpr (K::kOverlaps) {
        __syncwarp();
        await_phase(ring.empty(1), ring.parity() ^ 1U);
        if (leads) fetch.input(args, ring, 1);
      }
      __syncwarp();
      ring.advance();
    }
  }
}

}  // namespace halfweight::gpu::flat
