// The warp of the persistent kernel that brings tiles into the ring.
//
// Memory delivers an item of int4 tiles in 0.7 us, and after a pause the warp must request them faster than that. So
// its lanes never part: the compiler then keeps the ring in uniform registers, and issues an item's copies one right
// after another. With `flat::keep_full`, whose lanes do part, an item took 0.6 us.
//
// It paces its requests. About 50 KB on their way to each SM keep memory busy. More only lengthen the queues in which
// every access to a mailbox waits too, and let some SMs fall behind the others. When the ring is full and memory would
// idle, as at the end of attention, the warp may prefetch the next items into L2, at no more than memory's speed.
#pragma once

#include "backend/gpu/kernels/gemm/flat_pool.cuh"
#include "backend/gpu/kernels/persistent/block.cuh"

namespace halfweight::gpu::persistent {

/// Starts to bring data that is read once into L2.
__device__ inline void prefetch_read_once(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0],%1,%2;" ::"l"(from), "r"(bytes), "l"(read_once()));
}

class TileFetcher {
 public:
  using Fetch = flat::Fetch<Any>;

  __device__ TileFetcher(const Walker& walker, const Arguments& args)
      : next_(walker.ring<Any>(args.tasks[0])),
        oldest_(next_),
        stages_(args.tasks[0].gemm.stages),
        capacity_(args.tasks[0].gemm.pool_bytes),
        pacing_(args.pacing) {}

  /// Requests a round's items, each as soon as there is room for it. The task has `left` items from this round on, and
  /// `after` is its next round.
  __device__ __forceinline__ void request(const flat::Work& gemm, const Fetch& fetch, const Fetch& after, int left) {
    pool_.lay_out(gemm, fetch);
    const u32 to = pool_.address(next_, fetch);
    const u32 from = fetch.start - (fetch.lead() / format::kTileAlignment);
    const u32 bytes = fetch.bytes();
    const u32 wraps = __ballot_sync(kAllLanes, to == next_.pool() && bytes > 0);
    const u32 start = ((laps_ + __popc(wraps << (kWarpSize - 1 - lane_index()))) * capacity_) + (to - next_.pool());
    const u32 end = start + fetch.room();
    laps_ += __popc(wraps);
#pragma unroll 1
    for (int turn = 0; turn < min(left, Fetch::kRound); ++turn) {
      const int first_lane = turn * Any::kGroups;
      uint3 copies[Any::kGroups];
#pragma unroll
      for (int i = 0; i < Any::kGroups; ++i) {
        copies[i] = {from_lane(to, first_lane + i), from_lane(from, first_lane + i), from_lane(bytes, first_lane + i)};
      }
      prefetched_ = max(prefetched_, turn);
      claim(from_lane(start, first_lane), from_lane(end, first_lane + Any::kGroups - 1), [&] {
        if (prefetched_ >= min(left, turn + pacing_.items_prefetched)) return false;
        prefetch_if_idle(gemm, prefetched_ < Fetch::kRound ? fetch : after);
        return true;
      });
      if (pacing_.items_in_flight < stages_) {
        const flat::Ring<Any> earlier = requested_before(pacing_.items_in_flight);
        await_phase<true>(earlier.full(), earlier.parity() ^ 1U);
        sync_warp();
      }
      if (Fetch::turn() == turn) {
        next_.tile(Fetch::group()) = to + fetch.lead();
        arrive_expecting(next_.full(), bytes);
      }
      sync_warp();
      if (elect_one()) {
#pragma unroll
        for (const uint3& copy : copies) stream_bulk(copy.x, gemm.matrix.tile(copy.y), copy.z, next_.full());
      }
      sync_warp();
      next_.advance();
    }
    prefetched_ = max(0, prefetched_ - Fetch::kRound);
  }

  __device__ void finish() { next_.await_drained(); }

 private:
  /// Waits until the next stage is free, and the pool from `start` to `end`. Consumers release the items in order.
  /// Meanwhile it calls `work`, until that returns false.
  template <typename Idle>
  __device__ __forceinline__ void claim(u32 start, u32 end, const Idle& work) {
#pragma unroll 1
    for (; held_ > 0; --held_, oldest_.advance()) {
      const bool overlaps = lane_index() == oldest_.place().stage && end - start_ > capacity_;
      if (held_ < stages_ && __any_sync(kAllLanes, overlaps) == 0) break;
      for (Deadline deadline; !has_ended(oldest_.empty(), oldest_.parity()) && work();) deadline.check();
      await_phase<true>(oldest_.empty(), oldest_.parity());
      sync_warp();
    }
    if (lane_index() == next_.place().stage) start_ = start;
    ++held_;
  }

  static __device__ bool has_ended(u32 barrier, u32 parity) {
    return __all_sync(kAllLanes, has_phase_ended(barrier, parity)) != 0;
  }

  /// The stage of an earlier item, with the parity of its next lap. Before the first item that is a fresh barrier,
  /// which counts as ended.
  __device__ flat::Ring<Any> requested_before(int items) const {
    flat::Ring<Any> earlier = next_;
    earlier.advance(stages_ - items);
    return earlier;
  }

  /// Prefetches one more item into L2, if all that the ring has requested is there, and the last prefetch has had its
  /// time.
  __device__ __forceinline__ void prefetch_if_idle(const flat::Work& gemm, Fetch fetch) {
    const flat::Ring<Any> last = requested_before(1);
    const u32 now = uniform(sm_clock());
    if (now - prefetched_at_ < pacing_.item_cycles || !has_ended(last.full(), last.parity() ^ 1U))
      return __nanosleep(40);
#pragma unroll
    for (int i = 0; i < Any::kGroups; ++i) {
      const int lane = (prefetched_ % Fetch::kRound * Any::kGroups) + i;
      const u32 start = from_lane(fetch.start, lane);
      const u32 bytes = from_lane(fetch.end - fetch.start, lane) * format::kTileAlignment;
      if (elect_one()) prefetch_read_once(gemm.matrix.tile(start), bytes);
      sync_warp();
    }
    ++prefetched_, prefetched_at_ = now;
  }

  flat::Ring<Any> next_;
  /// The first of the `held_` items that have been requested, and are not yet known to be released.
  flat::Ring<Any> oldest_;
  int held_ = 0;
  int stages_;
  u32 capacity_;
  const Pacing& pacing_;
  /// The items before this one, counted from the round's start, have been requested or prefetched.
  int prefetched_ = 0;
  u32 prefetched_at_ = 0;
  flat::Pool<Any> pool_;
  /// Places in the pool are counted along all laps around it so far, modulo 2^32.
  u32 laps_ = 0;
  /// Lane s remembers where the item in stage s starts.
  u32 start_ = 0;
};

__device__ inline void fetch_tiles(const Arguments& args, const Walker& walker) {
  using Fetch = TileFetcher::Fetch;
  TileFetcher fetcher(walker, args);
#pragma unroll 1
  for (int i = 0; i < args.count; ++i) {
    const flat::Work& gemm = args.tasks[i].gemm;
    const Split split(gemm.schedule);
    Fetch next(gemm, split.first, split.last);
#pragma unroll 1
    for (int round = split.first; round < split.last; round += Fetch::kRound) {
      const Fetch fetch = next;
      if (round + Fetch::kRound < split.last) next = Fetch(gemm, round + Fetch::kRound, split.last);
      sync_warp();
      fetcher.request(gemm, fetch, next, split.last - round);
    }
    sync_warp();
  }
  fetcher.finish();
}

}  // namespace halfweight::gpu::persistent
