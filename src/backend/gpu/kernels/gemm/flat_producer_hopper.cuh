// Hopper's producer for the flat kernel: one warp, whose lanes take turns to issue bulk copies.
#pragma once

#include "backend/gpu/kernels/common/ptx/bulk.cuh"
#include "backend/gpu/kernels/gemm/flat_pool.cuh"
#include "backend/gpu/runtime/tensor_map.h"

namespace halfweight::gpu::flat {

using Input = CUtensorMap;

inline Input describe_input(const Half* x, int tokens, int columns, int chunk_tokens) {
  return map_boxes(x, {columns, tokens}, pitch_of(columns), box_rows(chunk_tokens));
}

/// Requests this lane's tile. The first group's lane also makes the stage wait for x, whose boxes have `box_bytes`
/// each.
template <typename K>
__device__ __forceinline__ void request_tile(const Work& args, const Ring<K>& ring, const PoolOf<K>& pool,
                                             const Fetch<K>& fetch, u32 box_bytes = K::kBoxBytes) {
  const int group = fetch.group();
  const u32 to = pool.address(ring, fetch);
  ring.tile(group) = to + fetch.lead();
  const u32 x_bytes = group > 0 || K::kPersistent ? 0 : (K::kOverlaps ? 1 : format::kWords) * box_bytes;
  arrive_expecting(ring.full(), fetch.bytes() + x_bytes);
  const std::uint8_t* from = args.matrix.tile(fetch.start) - fetch.lead();
  if (!is_paired<K>(args)) return stream_bulk(to, from, fetch.bytes(), ring.full());
  if (group % 2 == own_chunk() % 2) stream_bulk_to_pair(to, from, fetch.bytes(), ring.full());
}

template <typename K>
__device__ void request_box(const Input& x, const Ring<K>& ring, int tile_column, int word) {
  const u32 barrier = ring.full(K::kOverlaps ? word : 0);
  if (K::kOverlaps && word > 0) arrive_expecting(barrier, K::kBoxBytes);
  copy_box(ring.x() + (word * K::kBoxBytes), x,
           {(tile_column * format::kTileColumns) + (word * kBoxColumns), own_chunk() * K::kTokens, 0}, barrier);
}

/// Requests the first tiles, and only then awaits the kernel before.
template <typename K>
__device__ void produce(const Work& args, const Input& x, Ring<K> ring, int first, int last, int producer) {
  if (producer > 0) return;
  if (lane_index() == 0) prefetch_map(x);
  PoolOf<K> pool;
  const auto open = [&](const Fetch<K>& fetch) {
    const int early = min(kEarlyStages, last - first);
    Ring<K> own = ring;
    own.advance(fetch.turn());
    if (fetch.turn() < early) request_tile(args, own, pool, fetch);
    sync_warp();
    pool.claim_first(fetch, early);
    ring.advance(early);
    await_inputs();
    if (fetch.turn() < early && fetch.group() == 0) {
      for (int word = 0; word < format::kWords; ++word) request_box(x, own, fetch.tile_column, word);
    }
    sync_warp();
    return early;
  };
  const auto request = [&](const Fetch<K>& fetch, int turn) {
    const bool leads = fetch.turn() == turn && fetch.group() == 0;
    if (leads) request_box(x, ring, fetch.tile_column, 0);
    if (leads && !K::kOverlaps) request_box(x, ring, fetch.tile_column, 1);
    if (fetch.turn() == turn) request_tile(args, ring, pool, fetch);
    if constexpr (K::kOverlaps) {
      sync_warp();
      await_phase(ring.empty(1), ring.parity() ^ 1U);
      if (leads) request_box(x, ring, fetch.tile_column, 1);
    }
  };
  keep_full(args, ring, pool, first, last, request, open);
  ring.await_drained();
}

}  // namespace halfweight::gpu::flat
