// The flat kernel's producer warp, which keeps the ring full.
#pragma once

#include "backend/gpu/linear/flat_ring.cuh"

namespace halfweight::gpu::flat {

/// One lane's part of a round of items: one tile, and in a leading lane the boxes of x.
template <typename K>
struct Fetch {
  static constexpr int kRound = kWarpSize / K::kGroups;
  u32 start = 0;
  u32 end = 0;
  int tile_column = 0;

  static __device__ int group() { return lane_index() % K::kGroups; }
  static __device__ int turn() { return lane_index() / K::kGroups; }

  __device__ Fetch(const Work& args, int round, int last) {
    const int item = round + turn();
    tile_column = item % args.split.items_per_band;
    const int tile_row = tile_row_of<K>(args, item / args.split.items_per_band, group());
    if (item >= last) return;
    const u32* starts = args.matrix.starts + (tile_row * args.matrix.tiles_per_row) + tile_column;
    start = starts[0];
    end = starts[1];
  }

  __device__ void weights(const Work& args, const Ring<K>& ring) const {
    const u32 bytes = (end - start) * format::kTileAlignment;
    arrive_expecting(ring.full(),
                     bytes + (group() > 0 || K::kChained ? 0 : (K::kOverlaps ? K::kBoxBytes : K::kXBytes)));
    const std::uint8_t* from = args.matrix.tiles + (u64{start} * format::kTileAlignment);
    if (!is_paired<K>(args)) return stream_bulk(ring.tile(group()), from, bytes, ring.full());
    if (group() % 2 == own_chunk() % 2) stream_bulk_to_pair(ring.tile(group()), from, bytes, ring.full());
  }

  __device__ void input(const Arguments& args, const Ring<K>& ring, int word) const {
    const u32 barrier = ring.full(K::kOverlaps ? word : 0);
    if (K::kOverlaps && word > 0) arrive_expecting(barrier, K::kBoxBytes);
    copy_box(ring.x() + (word * K::kBoxBytes), args.x,
             {(tile_column * format::kTileColumns) + (word * kBoxColumns), own_chunk() * K::kTokens, 0}, barrier);
  }
};

/// The lanes look up a round of items at once, one round ahead, and take turns to issue them. `next` is the first
/// round's. In a chain, x is left to other warps.
template <typename K>
__device__ __forceinline__ void keep_full(const std::conditional_t<K::kChained, Work, Arguments>& args, Ring<K>& ring,
                                          Fetch<K> next, int first, int last) {
  constexpr int kRound = Fetch<K>::kRound;
  for (int round = first; round < last; round += kRound) {
    const Fetch<K> fetch = next;
    next = Fetch<K>(args, round + kRound, last);
#pragma unroll 1
    for (int i = 0; i < min(kRound, last - round); ++i) {
      await_phase(ring.empty(), ring.parity() ^ 1U);
      const bool leads = fetch.turn() == i && fetch.group() == 0;
      if constexpr (!K::kChained) {
        if (leads) fetch.input(args, ring, 0);
        if (leads && !K::kOverlaps) fetch.input(args, ring, 1);
      }
      if (fetch.turn() == i) fetch.weights(args, ring);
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

/// Requests the first tiles, and only then awaits the kernel before.
template <typename K>
__device__ void produce(const Arguments& args, Ring<K> ring, int first, int last) {
  const int early = min(kEarlyStages, last - first);
  if (lane_index() == 0) prefetch_map(args.x);
  const Fetch<K> opening(args, first, last);
  const Fetch<K> next(args, first + early, last);
  Ring<K> own = ring;
  own.advance(opening.turn());
  if (opening.turn() < early) opening.weights(args, own);
  __syncwarp();
  await_inputs();
  if (opening.turn() < early && opening.group() == 0) opening.input(args, own, 0), opening.input(args, own, 1);
  __syncwarp();
  ring.advance(early);
  keep_full(args, ring, next, first + early, last);
}

}  // namespace halfweight::gpu::flat
