// Where the flat kernel's tiles come from, and where in shared memory they go.
#pragma once

#include "backend/gpu/kernels/gemm/flat_ring.cuh"

namespace halfweight::gpu::flat {

/// The tile that one lane fetches. The warp's lanes together hold a round of `kRound` items.
template <typename K>
struct Fetch {
  static constexpr int kRound = kWarpSize / K::kGroups;
  u32 start = 0;
  u32 end = 0;
  int tile_column = 0;

  static __device__ int group() { return lane_index() % K::kGroups; }
  static __device__ int turn() { return lane_index() / K::kGroups; }

  Fetch() = default;
  __device__ Fetch(const Work& args, int round, int last) {
    const int item = round + turn();
    tile_column = item % args.schedule.items_per_band;
    const int tile_row = tile_row_of<K>(args, item / args.schedule.items_per_band, group());
    if (item < last) look_up(args.matrix, tile_row);
  }

  /// Finds the tile at `tile_column` of this row of tiles.
  __device__ void look_up(const TileView& matrix, int tile_row) {
    const u32 index = (tile_row * matrix.tiles_per_row) + tile_column;
    if (matrix.stride != 0) {  // Tiles of one size need no look-up in the index.
      start = index * matrix.stride, end = start + matrix.stride;
    } else {
      start = matrix.starts[index], end = matrix.starts[index + 1];
    }
  }

  /// A copy starts with the cache line that the tile starts in, this many bytes before it.
  __device__ u32 lead() const { return start * format::kTileAlignment % kLineBytes; }
  __device__ u32 bytes() const { return lead() + ((end - start) * format::kTileAlignment); }
  __device__ u32 room() const { return round_up<u32>(bytes(), kLineBytes); }
};

/// Lays tiles one after another around the ring's pool, so that a few large ones take no room from the others. A whole
/// producer warp runs it. A place is counted along all laps so far, modulo 2^32.
template <typename K>
class Pool {
 public:
  /// Finds a place for each lane's tile, after those of the round before.
  __device__ __forceinline__ void lay_out(const Work& args, const Fetch<K>& fetch) {
    const auto capacity = static_cast<u32>(args.pool_bytes);
    const u32 bytes = fetch.room();
    lap_ = from_lane(lap_, kWarpSize - 1);
    end_ = from_lane(end_, kWarpSize - 1) + inclusive_scan(bytes);
    // An item that all but fills the pool would run into its own start, unless it wraps as a whole.
    const bool whole = !K::kOnHopper && lanes_total<1, K::kGroups>(bytes) + bytes > capacity;
    const int first_to_wrap = lane_index() - (whole ? fetch.group() : 0);
    for (u32 over = 0; (over = __ballot_sync(kAllLanes, end_ > capacity)) != 0;) {
      const int first = from_lane(first_to_wrap, __ffs(static_cast<int>(over)) - 1);
      const u32 before = from_lane(end_ - bytes, first);
      if (lane_index() >= first) end_ -= before, lap_ += capacity;
    }
  }

  /// Where this lane's copy goes.
  __device__ u32 address(const Ring<K>& ring, const Fetch<K>& fetch) const { return ring.pool() + end_ - fetch.room(); }

  /// The place at which this lane's tile ends.
  __device__ u32 end() const { return lap_ + end_; }

  /// Gives the ring's stage to the item of this turn, and waits until the tiles in its way are released.
  __device__ __forceinline__ void claim(const Work& args, const Ring<K>& ring, const Fetch<K>& fetch, int turn) {
    const u32 start = start_of(fetch, turn);
    const u32 end = from_lane(lap_ + end_, ((turn + 1) * K::kGroups) - 1);
    const int stage = lane_index();
    const bool reused = stage == ring.place().stage;
    if (reused || (stage < args.stages && end - stage_start_ > static_cast<u32>(args.pool_bytes))) {
      await_phase(ring.empty_of(stage), stage_parity_);
    }
    if (reused) stage_start_ = start, stage_parity_ ^= 1U;
    sync_warp();
  }

  /// Gives an empty ring's first stages to the first items.
  __device__ __forceinline__ void claim_first(const Fetch<K>& fetch, int items) {
    stage_start_ = start_of(fetch, min(lane_index(), items - 1));
    if (lane_index() < items) stage_parity_ = 0;
  }

 private:
  __device__ u32 start_of(const Fetch<K>& fetch, int turn) const {
    return from_lane(lap_ + end_ - fetch.room(), turn * K::kGroups);
  }

  /// Where this lane's tile ends: the start of its lap around the pool, and the offset from there.
  u32 lap_ = 0;
  u32 end_ = 0;
  /// Lane s remembers the item that stage s had last.
  u32 stage_start_ = 0;
  u32 stage_parity_ = 1;
};

struct NoOpening {
  template <typename K>
  __device__ int operator()(const Fetch<K>& /*fetch*/) const {
    return 0;
  }
};

/// Calls `request(fetch, turn)` for each item, once its stage and its place are free. The lanes look up a round of
/// items at once, one round ahead. Before that, `open(fetch)` may itself request some items, and returns how many.
/// A kernel with another order of items gives a `Fetched` that extends `Fetch`.
template <typename K, typename Fetched = Fetch<K>, typename Arguments, typename Request, typename Open = NoOpening>
__device__ __forceinline__ void keep_full(const Arguments& args, Ring<K>& ring, Pool<K>& pool, int first, int last,
                                          const Request& request, const Open& open = {}) {
  constexpr int kRound = Fetch<K>::kRound;
  Fetched next(args, first, last);
  for (int round = first; round < last; round += kRound) {
    const Fetched fetch = next;
    next = Fetched(args, round + kRound, last);
    pool.lay_out(args, fetch);
#pragma unroll 1
    for (int turn = round == first ? open(fetch) : 0; turn < min(kRound, last - round); ++turn) {
      pool.claim(args, ring, fetch, turn);
      request(fetch, turn);
      sync_warp();
      ring.advance();
    }
  }
}

}  // namespace halfweight::gpu::flat
