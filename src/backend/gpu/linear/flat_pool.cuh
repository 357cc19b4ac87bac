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

/// Lays tiles end to end around the ring's pool, so that a few large ones take no room from the others. A whole
/// producer warp runs it. A place is counted along all laps so far, modulo 2^32.
template <typename K>
class Pool {
 public:
  /// Finds a place for each lane's tile, after those of the round before.
  __device__ __forceinline__ void lay_out(const Work& args, const Fetch<K>& fetch) {
    const auto capacity = static_cast<u32>(args.pool_bytes);
    const u32 bytes = fetch.bytes();
    lap_ = from_lane(lap_, kWarpSize - 1);
    end_ = from_lane(end_, kWarpSize - 1) + inclusive_scan(bytes);
    // An item that all but fills the pool would run into its own start, unless it wraps as a whole.
    const bool whole = !K::kOnHopper && lanes_total<1, K::kGroups>(bytes) + format::kMaxTileBytes > capacity;
    const int first_to_wrap = lane_index() - (whole ? fetch.group() : 0);
    for (u32 over = 0; (over = __ballot_sync(kAllLanes, end_ > capacity)) != 0;) {
      const int first = from_lane(first_to_wrap, __ffs(static_cast<int>(over)) - 1);
      const u32 before = from_lane(end_ - bytes, first);
      if (lane_index() >= first) end_ -= before, lap_ += capacity;
    }
  }

  /// The shared address of this lane's tile.
  __device__ u32 address(const Ring<K>& ring, const Fetch<K>& fetch) const {
    return ring.pool() + end_ - fetch.bytes();
  }

  /// Gives the ring's stage to the item of this turn, and waits until the tiles in its way are released.
  __device__ __forceinline__ void claim(const Work& args, const Ring<K>& ring, const Fetch<K>& fetch, int turn) {
    const u32 start = from_lane(lap_ + end_ - fetch.bytes(), turn * K::kGroups);
    const u32 end = from_lane(lap_ + end_, ((turn + 1) * K::kGroups) - 1);
    const int stage = lane_index();
    const bool reused = stage == ring.place().stage;
    if (reused || (stage < args.stages && end - stage_start_ > static_cast<u32>(args.pool_bytes))) {
      await_phase<K::kChained>(ring.empty_of(stage), stage_parity_);
    }
    if (reused) stage_start_ = start, stage_parity_ ^= 1U;
    sync_warp();
  }

 private:
  /// Where this lane's tile ends: the start of its lap, and the rest.
  u32 lap_ = 0;
  u32 end_ = 0;
  /// Lane s remembers the item that stage s had last.
  u32 stage_start_ = 0;
  u32 stage_parity_ = 1;
};

/// Calls `request(fetch, turn)` for each item, once its stage and its place are free. The lanes look up a round of
/// items at once, one round ahead; `next` is the first round's.
template <typename K, typename Request>
__device__ __forceinline__ void keep_full(const Work& args, Ring<K>& ring, Pool<K>& pool, Fetch<K> next, int first,
                                          int last, const Request& request) {
  constexpr int kRound = Fetch<K>::kRound;
  for (int round = first; round < last; round += kRound) {
    const Fetch<K> fetch = next;
    next = Fetch<K>(args, round + kRound, last);
    pool.lay_out(args, fetch);
#pragma unroll 1
    for (int turn = 0; turn < min(kRound, last - round); ++turn) {
      pool.claim(args, ring, fetch, turn);
      request(fetch, turn);
      sync_warp();
      ring.advance();
    }
  }
}

}  // namespace halfweight::gpu::flat
