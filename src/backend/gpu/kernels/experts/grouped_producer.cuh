// The grouped kernel's producer. It fills the ring as the flat kernel's does, but finds each item's tiles and its rows
// of x through the routing.
#pragma once

#include "backend/gpu/kernels/experts/grouped_ring.cuh"
#include "backend/gpu/kernels/experts/share.h"
#ifdef HALFWEIGHT_AMPERE
#include "backend/gpu/kernels/gemm/flat_producer_ampere.cuh"
#else
#include "backend/gpu/kernels/experts/prefetch_index.cuh"
#include "backend/gpu/kernels/gemm/flat_producer_hopper.cuh"
#endif

namespace halfweight::gpu::grouped {

__device__ inline void await_routing(const Work& args) {
  if (!args.follows) await_inputs();
}

/// With one token the count is known, so a block finds its items while the routing is still being computed.
__device__ inline int count_chunks(const Work& args) {
  if (args.known_chunks > 0) return args.known_chunks;
  await_routing(args);
  return load_result(args.routing.chunk_count);
}

/// The kernel's arguments together with a block's share of the work.
template <typename K>
struct Job {
  const Work& args;
  int expert_bands;
  Share share;

  __device__ explicit Job(const Work& work)
      : args(work),
        expert_bands(ceil_div(work.expert_tile_rows, K::kGroups)),
        share(expert_bands * count_chunks(work), work.matrix.tiles_per_row, most_band_splits(K::kTokens),
              static_cast<int>(gridDim.y), flat::own_split()) {}

  // NOLINTNEXTLINE(google-explicit-constructor): the pool takes it in place of the flat kernel's arguments.
  __device__ operator const flat::Work&() const { return args; }
};

template <typename K>
struct Fetch : flat::Fetch<K> {
  Run run{};

  __device__ Fetch(const Job<K>& job, int round, int last) {
    // With three groups, the last lanes have no turn.
    if (round + this->turn() >= last || this->turn() >= this->kRound) return;
    const Position position = job.share.position(round + this->turn());
    const unsigned band = position.band;
    const Chunk* const chunk = job.args.routing.chunks + (band / job.expert_bands);
    run.band = static_cast<int>(band % job.expert_bands);
    run.items = static_cast<std::int16_t>(position.run);
    run.senders = static_cast<std::int16_t>(position.column > 0 ? -1 : job.share.senders(position.band));
    this->tile_column = position.column;
    // This keeps the divisions above ahead of the wait.
    asm volatile("" ::"l"(chunk), "r"(run.band), "h"(run.items), "h"(run.senders), "r"(position.column));
    await_routing(job.args);
    run.chunk = load_routed(chunk);
    this->look_up(job.args.matrix, tile_row_of<K>(job.args, run, this->group()));
  }

  [[nodiscard]] __device__ int x_row(const Work& args) const { return args.shares_x ? 0 : run.chunk.first_row; }
};

#ifdef HALFWEIGHT_AMPERE

template <typename K>
__device__ void produce(const Job<K>& job, const flat::Input& x, flat::Ring<K> ring, Control& control, int producer) {
  flat::Pool<K> pool;
  flat::keep_full<K, Fetch<K>>(job, ring, pool, 0, job.share.items(), [&](const Fetch<K>& fetch, int turn) {
    const int leader = turn * K::kGroups;
    if (producer == 0 && lane_index() == leader) control.runs[ring.place().stage] = fetch.run;
    sync_warp();
    const flat::Input rows{row_at(x.values, from_lane(fetch.x_row(job.args), leader), pitch_of(x.columns)), x.columns};
    flat::request_item<K>(job.args, rows, from_lane(int{fetch.run.chunk.rows}, leader), ring, pool, fetch, turn,
                          producer);
  });
  commit_copies();
  await_copies<0>();
  ring.await_drained();
}

__device__ inline void prepare_fetching(const Work& /*args*/, const flat::Input& /*x*/) {}

#else

__device__ inline void prepare_fetching(const Work& args, const flat::Input& x) {
  if (lane_index() > 0) return;
  prefetch_map(x);
  if (!args.follows) prefetch_index(args.matrix, blockIdx.y, gridDim.y);
}

template <typename K>
__device__ u32 box_bytes(const Fetch<K>& fetch) {
  return round_up(int{fetch.run.chunk.rows}, kRowStep<K>) * kSwizzleBytes;
}

/// Requests this lane's tile. The first group's lane also tells the consumers of the run, and has the stage wait for
/// boxes of x of this size.
template <typename K>
__device__ __forceinline__ void request_tile(const Work& args, const flat::Ring<K>& ring, const flat::Pool<K>& pool,
                                             Control& control, const Fetch<K>& fetch, u32 x_box_bytes) {
  if (fetch.group() == 0) control.runs[ring.place().stage] = fetch.run;
  flat::request_tile<K>(args, ring, pool, fetch, x_box_bytes);
}

/// Requests one word's columns of the chunk's rows.
template <typename K>
__device__ void request_rows(const Work& args, const flat::Input& x, const flat::Ring<K>& ring, const Fetch<K>& fetch,
                             int word) {
  const u32 barrier = ring.full(K::kOverlaps ? word : 0);
  if (K::kOverlaps && word > 0) arrive_expecting(barrier, box_bytes(fetch));
  const int column = (fetch.tile_column * format::kTileColumns) + (word * kBoxColumns);
#pragma unroll
  for (int row = 0; row < K::kTokens; row += kRowStep<K>) {
    if (row > 0 && row >= fetch.run.chunk.rows) break;
    copy_box(ring.x() + (word * K::kBoxBytes) + (row * kSwizzleBytes), x, {column, fetch.x_row(args) + row, 0},
             barrier);
  }
}

/// If the routing is there before x is, the first tiles are requested early.
template <typename K>
__device__ void produce(const Job<K>& job, const flat::Input& x, flat::Ring<K> ring, Control& control, int producer) {
  if (producer > 0) return;
  const Work& args = job.args;
  flat::Pool<K> pool;
  const auto open = [&](const Fetch<K>& fetch) {
    release_next_kernel();
    if (!args.follows) return 0;
    const int early = min(flat::kEarlyStages, job.share.items());
    flat::Ring<K> own = ring;
    own.advance(fetch.turn());
    if (fetch.turn() < early) request_tile(args, own, pool, control, fetch, box_bytes(fetch));
    sync_warp();
    pool.claim_first(fetch, early);
    ring.advance(early);
    await_inputs();
    if (fetch.turn() < early && fetch.group() < format::kWords) request_rows(args, x, own, fetch, fetch.group());
    sync_warp();
    return early;
  };
  const auto request = [&](const Fetch<K>& fetch, int turn) {
    const bool owns = fetch.turn() == turn;
    if (K::kTokens == kLargeChunk && args.ungathered != nullptr) {
      if (owns) request_tile(args, ring, pool, control, fetch, 0);
      return;
    }
    if (owns && fetch.group() < (K::kOverlaps ? 1 : format::kWords)) request_rows(args, x, ring, fetch, fetch.group());
    if (owns) request_tile(args, ring, pool, control, fetch, box_bytes(fetch));
    if constexpr (K::kOverlaps) {
      sync_warp();
      await_phase(ring.empty(1), ring.parity() ^ 1U);
      if (owns && fetch.group() == 0) request_rows(args, x, ring, fetch, 1);
    }
  };
  flat::keep_full<K, Fetch<K>>(job, ring, pool, 0, job.share.items(), request, open);
  sync_warp();
  ring.await_drained();
}

#endif

}  // namespace halfweight::gpu::grouped
