// The warp of the persistent kernel that brings tiles into the ring.
//
// Memory delivers an item of int4 tiles in 0.7 us, and after a pause the warp must request them much faster than that.
// But a lone warp runs only about 250 instructions in a microsecond. So its lanes plan a round of eight items at once,
// a tile each, down to the barriers that each item waits for. What is left for an item is to wait and to copy.
//
// It paces its requests. About 50 KB on their way to each SM keep memory busy. More only lengthen the queues in which
// every access to a mailbox waits too, and let some SMs fall behind the others. When the ring is full and memory would
// idle, as at the end of attention, the warp may prefetch the next items into L2, at no more than memory's speed.
#pragma once

#include "backend/gpu/kernels/persistent/prefetch.cuh"

namespace halfweight::gpu::persistent {

/// The plan of a round, in shared memory.
struct RoundPlan {
  /// Enough for a round's items and for those in the ring before them.
  static constexpr u32 kRemembered = TileFetch::kRound + flat::kMaxStages;

  struct alignas(sizeof(uint4)) Item {
    /// For each tile, the shared address, the start within the matrix, and the size of its copy.
    u32 to[Any::kGroups];
    u32 from[Any::kGroups];
    u32 bytes[Any::kGroups];
    /// Two barriers, each followed by a parity: the release that makes room for the item, and the arrival of the
    /// earlier item that its pace depends on.
    u32 waits[Any::kGroups];
  };

  Item items[TileFetch::kRound];
  /// Where in the pool the latest items start, by their number.
  u32 starts[kRemembered];
};

class TileFetcher {
 public:
  __device__ TileFetcher(const Walker& walker, const Arguments& args, RoundPlan& plan)
      : next_(walker.ring<Any>(args.tasks[0])),
        walker_(walker),
        work_(args.tasks[0].gemm),
        pacing_(args.pacing),
        plan_(plan),
        inverse_stages_(ceil_div(1 << kInverseBits, work_.stages)) {
    plan.starts[lane_index() % RoundPlan::kRemembered] = 0;
    sync_warp();
  }

  /// Requests a round of `count` items, each as soon as there is room for it.
  __device__ __forceinline__ void request(const TileView& matrix, const TileFetch& fetch, int count,
                                          ItemCount& requested) {
    plan(fetch);
    const u32 tile = pool_.address(next_, fetch) + fetch.lead();
    int prefetched = 0;
#pragma unroll 1
    for (int turn = 0; turn < count; ++turn) {
      const RoundPlan::Item& planned = plan_.items[turn];
      if (pacing_.items_prefetched > 0) {
        const int end = min(count, turn + pacing_.items_prefetched);
        prefetched = max(prefetched, turn);
        for (Deadline deadline; prefetched < end && !has_ended(planned.waits[0], planned.waits[1]); deadline.check()) {
          if (prefetch_if_idle(matrix, plan_.items[prefetched])) ++prefetched;
        }
      }
      const RoundPlan::Item item = planned;
      await_phase<true>(item.waits[0], item.waits[1]);
      await_phase<true>(item.waits[2], item.waits[3]);
      sync_warp();
      if (TileFetch::turn() == turn) {
        next_.tile(TileFetch::group()) = tile;
        arrive_expecting(next_.full(), fetch.bytes());
      }
      sync_warp();
      if (elect_one()) {
#pragma unroll
        for (int i = 0; i < Any::kGroups; ++i)
          stream_bulk(item.to[i], matrix.tile(item.from[i]), item.bytes[i], next_.full());
      }
      sync_warp();
      requested.set(static_cast<int>(++requested_));
      next_.advance();
    }
  }

  __device__ void finish() { next_.await_drained(); }

 private:
  static constexpr int kInverseBits = 16;

  __device__ __forceinline__ void plan(const TileFetch& fetch) {
    static_assert(Any::kGroups == 4 && flat::kMaxStages == 2 * Any::kGroups);
    const int group = TileFetch::group();
    const int turn = TileFetch::turn();
    pool_.lay_out(work_, fetch);
    RoundPlan::Item& item = plan_.items[turn];
    item.to[group] = pool_.address(next_, fetch);
    item.from[group] = fetch.start - (fetch.lead() / format::kTileAlignment);
    item.bytes[group] = fetch.bytes();
    const u32 number = requested_ + turn;
    if (group == 0) plan_.starts[number % RoundPlan::kRemembered] = pool_.end() - fetch.room();
    const u32 end = from_lane(pool_.end(), lane_index() | (Any::kGroups - 1));
    sync_warp();

    // The item's four lanes count how many of the items just before it fit in the pool beside it. Consumers release
    // the items in order, so it waits only for the latest one that is in its way, or that has its stage.
    int beside = 0;
#pragma unroll
    for (int first = 1; first <= flat::kMaxStages; first += Any::kGroups) {
      const u32 start = plan_.starts[(number - first - group) % RoundPlan::kRemembered];
      const u32 fit = __ballot_sync(kAllLanes, end - start <= static_cast<u32>(work_.pool_bytes));
      beside += __popc(fit & (0xFU << (turn * Any::kGroups)));
    }
    const bool is_release = group < 2;
    const flat::Ring<Any> earlier =
        ring_at(turn - min(is_release ? beside + 1 : pacing_.items_in_flight, work_.stages));
    item.waits[group] = group % 2 == 1 ? earlier.parity() : (is_release ? earlier.empty() : earlier.full());
    sync_warp();
  }

  /// The place of the item that comes `offset` after the next one, which may be up to a lap before it. An item before
  /// the first gets parity 1, which on a fresh barrier counts as ended.
  __device__ flat::Ring<Any> ring_at(int offset) const {
    const int stages = next_.place().stage + offset + work_.stages;
    const int laps = (stages * inverse_stages_) >> kInverseBits;
    return {work_, walker_.memory, walker_.control, {stages - (laps * work_.stages), (next_.parity() + laps + 1) % 2}};
  }

  static __device__ bool has_ended(u32 barrier, u32 parity) {
    return __all_sync(kAllLanes, has_phase_ended(barrier, parity)) != 0;
  }

  /// Prefetches an item into L2, if all that the ring has requested is there, and the last prefetch has had its time.
  __device__ __forceinline__ bool prefetch_if_idle(const TileView& matrix, const RoundPlan::Item& item) {
    const flat::Ring<Any> last = ring_at(-1);
    const u32 now = uniform(sm_clock());
    if (now - prefetched_at_ < pacing_.item_cycles || !has_ended(last.full(), last.parity())) {
      __nanosleep(40);
      return false;
    }
    if (elect_one()) {
#pragma unroll
      for (int i = 0; i < Any::kGroups; ++i) prefetch_read_once(matrix.tile(item.from[i]), item.bytes[i]);
    }
    sync_warp();
    prefetched_at_ = now;
    return true;
  }

  flat::Ring<Any> next_;
  Walker walker_;
  /// Any task's, for the size of the ring.
  const flat::Work& work_;
  const Pacing& pacing_;
  RoundPlan& plan_;
  int inverse_stages_;
  flat::Pool<Any> pool_;
  u32 requested_ = 0;
  u32 prefetched_at_ = 0;
};

__device__ inline void fetch_tiles(const Arguments& args, const Walker& walker, RoundPlan& plan, ItemCount& requested) {
  TileFetcher fetcher(walker, args, plan);
  for_each_round(args, [&](const TileView& matrix, const TileFetch& fetch, int count) {
    fetcher.request(matrix, fetch, count, requested);
  });
  fetcher.finish();
}

}  // namespace halfweight::gpu::persistent
