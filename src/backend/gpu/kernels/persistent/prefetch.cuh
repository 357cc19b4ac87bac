// The warp of the persistent kernel that keeps memory busy while the ring stands still, during attention and the norms.
//
// It follows the block's items on a schedule that is a little slower than memory. While a GEMM runs, the ring outruns
// that schedule, and the warp does nothing. Once the ring has fallen behind, the warp prefetches each item into L2 when
// it is due. It never hurries to make up for lost time, since mailboxes wait in the same queues as tiles.
#pragma once

#include "backend/gpu/kernels/persistent/rounds.cuh"

namespace halfweight::gpu::persistent {

/// A count of items in shared memory, which one warp raises and another watches. It orders nothing else.
class ItemCount {
 public:
  __device__ void set(int count) {
    asm volatile("st.relaxed.cta.shared.u32 [%0],%1;" ::"r"(shared_address(&count_)), "r"(count));
  }
  __device__ int get() const {
    int count;
    asm volatile("ld.relaxed.cta.shared.u32 %0,[%1];" : "=r"(count) : "r"(shared_address(&count_)));
    return uniform(count);
  }

 private:
  int count_;
};

/// Starts to bring data that is read once into L2.
__device__ inline void prefetch_read_once(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0],%1,%2;" ::"l"(from), "r"(bytes), "l"(read_once()));
}

/// The GPU's clock in nanoseconds, modulo 2^32. Unlike an SM's, it keeps its speed under the power limit, as memory
/// does.
__device__ inline u32 nanoseconds() {
  u32 time;
  asm volatile("mov.u32 %0,%%globaltimer_lo;" : "=r"(time));
  return uniform(time);
}

/// The schedule falls at most this many nanoseconds behind the ring, so a longer pause of the ring starts the
/// prefetches.
inline constexpr int kMostRingLead = 3000;

/// `requested` counts the items that the ring has asked for.
__device__ inline void prefetch_tiles(const Arguments& args, const ItemCount& requested) {
  int item = 0;
  u32 due = nanoseconds();
  for_each_round(args, [&](const TileView& matrix, const TileFetch& fetch, int count) {
    const u32 bytes = (fetch.end - fetch.start) * format::kTileAlignment;
    const auto duration =
        static_cast<u32>(static_cast<float>(lanes_total<1, Any::kGroups>(bytes)) * args.pacing.byte_nanoseconds);
#pragma unroll 1
    for (int lane = 0; lane < count * Any::kGroups; lane += Any::kGroups, ++item) {
      uint2 tiles[Any::kGroups];
#pragma unroll
      for (int i = 0; i < Any::kGroups; ++i) tiles[i] = {from_lane(fetch.start, lane + i), from_lane(bytes, lane + i)};
      int ahead = 0;
      int late = 0;
      for (Deadline deadline;; deadline.check()) {
        ahead = item - requested.get();
        late = static_cast<int>(nanoseconds() - due);
        // A clock that seems to be far behind has wrapped during a pause.
        if (ahead < 0 || (ahead < args.pacing.items_ahead && (late >= 0 || late < -(1 << 20)))) break;
        __nanosleep(64);
      }
      if (ahead >= 0 && elect_one()) {
#pragma unroll
        for (const uint2& tile : tiles) prefetch_read_once(matrix.tile(tile.x), tile.y);
      }
      sync_warp();
      due += from_lane(duration, lane) + late - min(max(late, -kMostRingLead), 0);
    }
  });
}

}  // namespace halfweight::gpu::persistent
