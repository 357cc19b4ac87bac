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
  const u32 x_bytes = group > 0 ? 0 : (K::kOverlaps ? 1 : format::kWords) * box_bytes;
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

/// `produce` for tiles of one size, which each have a fixed place in their stage. That spares the pool's bookkeeping. A
/// lone warp runs only about 170 instructions while memory delivers an item of 4-bit tiles, so it must take far fewer.
template <typename K>
__device__ void produce_uniform(const Work& args, const Input& x, Ring<K> ring, int first, int last) {
  constexpr u32 kLineUnits = kLineBytes / format::kTileAlignment;
  const u32 stride = args.matrix.stride;
  const u32 place_bytes = most_room(static_cast<int>(stride * format::kTileAlignment));
  const int columns = args.schedule.items_per_band;
  int band = first / columns;
  int column = first % columns;
  // The first lanes each announce a group's tile, and one lane copies them all.
  const int own_group = lane_index();
  const u32 own_x_bytes = own_group == 0 ? K::kXBytes : 0;
  u32 own_start = 0;
  u32 starts[K::kGroups];
  const auto find_tiles = [&] {
    const auto start_of = [&](int group) { return ((tile_row_of<K>(args, band, group) * columns) + column) * stride; };
    own_start = start_of(own_group);
#pragma unroll
    for (int group = 0; group < K::kGroups; ++group) starts[group] = start_of(group);
  };
  find_tiles();
  const auto request_tiles = [&] {
    const u32 places = ring.pool() + (ring.place().stage * K::kGroups * place_bytes);
    if (own_group < K::kGroups) {
      const u32 lead = own_start % kLineUnits * format::kTileAlignment;
      ring.tile(own_group) = places + (own_group * place_bytes) + lead;
      arrive_expecting(ring.full(), lead + (stride * format::kTileAlignment) + own_x_bytes);
    }
    sync_warp();
    if (elect_one()) {
#pragma unroll
      for (int group = 0; group < K::kGroups; ++group) {
        const u32 lead = starts[group] % kLineUnits;
        stream_bulk(places + (group * place_bytes), args.matrix.tile(starts[group] - lead),
                    (lead + stride) * format::kTileAlignment, ring.full());
      }
    }
    sync_warp();
    ring.advance();
    own_start += stride;
#pragma unroll
    for (u32& start : starts) start += stride;
    if (++column == columns) column = 0, ++band, find_tiles();
  };
  const auto request_x = [&](const Ring<K>& stage, int tile_column) {
    if (elect_one()) {
#pragma unroll
      for (int word = 0; word < format::kWords; ++word) request_box(x, stage, tile_column, word);
    }
    sync_warp();
  };

  if (elect_one()) prefetch_map(x);
  // 4-bit tiles are small enough for more of them to arrive while the kernel before still runs.
  constexpr int kEarly = traits_of(K::kCodec.values).bits == 4 ? 5 : kEarlyStages;
  const int early = min(min(kEarly, args.stages), last - first);
  Ring<K> opening = ring;
  int opening_column = column;
#pragma unroll 1
  for (int i = 0; i < early; ++i) request_tiles();
  await_inputs();
#pragma unroll 1
  for (int i = 0; i < early; ++i, opening.advance()) {
    request_x(opening, opening_column);
    if (++opening_column == columns) opening_column = 0;
  }
#pragma unroll 1
  for (int left = last - first - early; left > 0; --left) {
    await_phase(ring.empty(), ring.parity() ^ 1U);
    sync_warp();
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
