// Where the flat kernel's tiles come from, and where in shared memory they go.
#pragma once

#include "backend/gpu/linear/flat_ring.cuh"

namespace halfweight::gpu::flat {

/// One lane's part of a round of items: one tile.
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

  __device__ u32 bytes() const { return (end - start) * format::kTileAlignment; }
};

/// Calls `visit(fetch, turn)` for each item. The lanes look up a round of them at once, one round ahead; `next` is the
/// first round's.
template <typename K, typename Visit>
__device__ __forceinline__ void for_each_item(const Work& args, Fetch<K> next, int first, int last, const Visit& visit) {
  constexpr int kRound = Fetch<K>::kRound;
  for (int round = first; round < last; round += kRound) {
    const Fetch<K> fetch = next;
    next = Fetch<K>(args, round + kRound, last);
#pragma unroll 1
    for (int turn = 0; turn < min(kRound, last - round); ++turn) visit(fetch, turn);
  }
}

/// Lays tiles end to end around the ring's pool, so that a few large ones take no room from the others.
/// A whole producer warp runs it. Its lane s remembers the item that stage s had last.
template <typename K>
class Pool {
 public:
  /// Places the item of this turn, which is for the ring's stage, and waits until the tiles in its way are released.
  /// Returns the shared address of the tile of `group`.
  __device__ __forceinline__ u32 place(const Work& args, const Ring<K>& ring, const Fetch<K>& fetch, int turn,
                                       int group) {
    u32 sizes[K::kGroups];
    u32 total = 0;
#pragma unroll
    for (int i = 0; i < K::kGroups; ++i) {
      sizes[i] = from_lane(fetch.bytes(), (turn * K::kGroups) + i);
      total += sizes[i];
    }
    const auto capacity = static_cast<u32>(args.pool_bytes);
    const auto make_room = [&](u32 bytes) {
      if (head_ + bytes > capacity) passed_ += capacity, head_ = 0;
    };
    // An item that all but fills the pool would run into its own start.
    if (total + format::kMaxTileBytes > capacity) make_room(total);
    const u32 start = passed_ + head_;
    u32 own = 0;
#pragma unroll
    for (int i = 0; i < K::kGroups; ++i) {
      make_room(sizes[i]);
      if (i == group) own = head_;
      head_ += sizes[i];
    }

    const int lane = lane_index();
    if (lane < args.stages && passed_ + head_ - last_start_ > capacity) await_phase(ring.empty_of(lane), last_parity_);
    sync_warp();
    if (lane == ring.place().stage) last_start_ = start, last_parity_ = ring.parity();
    return ring.pool() + own;
  }

 private:
  /// A place is counted along all laps so far, modulo 2^32.
  u32 passed_ = 0;
  u32 head_ = 0;
  u32 last_start_ = 0;
  u32 last_parity_ = 1;
};

}  // namespace halfweight::gpu::flat
