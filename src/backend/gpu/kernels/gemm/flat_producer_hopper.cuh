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
__device__ __forceinline__ void request_tile(const Work& args, const Ring<K>& ring, const Pool<K>& pool,
                                             const Fetch<K>& fetch, u32 box_bytes = K::kBoxBytes) {
  const int group = fetch.group();
  const u32 to = pool.address(ring, fetch);
  ring.tile(group) = to + fetch.lead();
  const u32 x_bytes = group > 0 || K::kPersistent ? 0 : (K::kOverlaps ? 1 : format::kWords) * box_bytes;
  arrive_expecting(ring.full(), fetch.bytes() + x_bytes);
  const std::uint8_t* from = args.matrix.tile(fetch.start) - fetch.lead();
  stream_bulk(to, from, fetch.bytes(), ring.full());
}

template <typename K>
__device__ void request_box(const Input& x, const Ring<K>& ring, int tile_column, int word) {
  const u32 barrier = ring.full(K::kOverlaps ? word : 0);
  if (K::kOverlaps && word > 0) arrive_expecting(barrier, K::kBoxBytes);
  copy_box(ring.x() + (word * K::kBoxBytes), x,
           {(tile_column * format::kTileColumns) + (word * kBoxColumns), own_chunk() * K::kTokens, 0}, barrier);
}

/// `produce` for tiles of one size, which each have a fixed place in their stage. That spares the pool's bookkeeping,
/// which takes nearly as long as memory does to deliver an item of 4-bit tiles.
template <typename K>
__device__ void produce_uniform(const Work& args, const Input& x, Ring<K> ring, int first, int last) {
  const u32 bytes = args.matrix.stride * format::kTileAlignment;
  const u32 place_bytes = most_room(static_cast<int>(bytes));
  const int columns = args.schedule.items_per_band;
  int band = first / columns;
  int column = first % columns;
  const auto request_tiles = [&] {
#pragma unroll
    for (int group = 0; group < K::kGroups; ++group) {
      const u32 start = ((tile_row_of<K>(args, band, group) * columns) + column) * args.matrix.stride;
      const u32 lead = start * format::kTileAlignment % kLineBytes;
      const u32 to = ring.pool() + (((ring.place().stage * K::kGroups) + group) * place_bytes);
      if (elect_one()) {
        ring.tile(group) = to + lead;
        arrive_expecting(ring.full(), lead + bytes + (group == 0 ? K::kXBytes : 0));
        stream_bulk(to, args.matrix.tile(start) - lead, lead + bytes, ring.full());
      }
    }
    ring.advance();
    if (++column == columns) column = 0, ++band;
  };
  const auto request_x = [&](const Ring<K>& stage, int tile_column) {
    if (!elect_one()) return;
#pragma unroll
    for (int word = 0; word < format::kWords; ++word) request_box(x, stage, tile_column, word);
  };

  if (elect_one()) prefetch_map(x);
  const int early = min(int{kEarlyStages}, last - first);
  Ring<K> opening = ring;
#pragma unroll 1
  for (int i = 0; i < early; ++i) request_tiles();
  await_inputs();
#pragma unroll 1
  for (int i = 0; i < early; ++i, opening.advance()) request_x(opening, (first + i) % columns);
#pragma unroll 1
  for (int left = last - first - early; left > 0; --left) {
    await_phase(ring.empty(), ring.parity() ^ 1U);
    request_x(ring, column);
    request_tiles();
  }
  ring.await_drained();
}

/// Requests the first tiles, and only then awaits the kernel before.
template <typename K>
__device__ void produce(const Work& args, const Input& x, Ring<K> ring, int first, int last, int producer) {
  if (producer > 0) return;
  if constexpr (is_grouped(K::kCodec) && !K::kOverlaps) return produce_uniform(args, x, ring, first, last);
  if (lane_index() == 0) prefetch_map(x);
  Pool<K> pool;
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
