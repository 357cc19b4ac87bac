// Ampere's producer for the flat kernel: a warp for each tile of an item, whose lanes copy 16 bytes at a time.
#pragma once

#include "backend/gpu/kernels/gemm/flat_pool.cuh"

namespace halfweight::gpu::flat {

struct Input {
  /// [token][pitch].
  const Half* values;
  int columns;
};

inline Input describe_input(const Half* x, int /*tokens*/, int columns, int /*chunk_tokens*/) { return {x, columns}; }

/// What lies outside x arrives as zeros.
template <typename K>
__device__ __forceinline__ void copy_boxes(const Input& x, int tokens, u32 to, int tile_column, int producer) {
  const int thread = (producer * kWarpSize) + lane_index();
  const int piece = thread % kRowPieces;
  const int column = (tile_column * format::kTileColumns) + (8 * piece);
  const int bytes = min(max(x.columns - column, 0), 8) * int{sizeof(Half)};
#pragma unroll
  for (int first = 0; first < K::kTokens; first += K::kGroups * kWarpSize / kRowPieces) {
    const int row = first + (thread / kRowPieces);
    const int token = (own_chunk() * K::kTokens) + row;
    const bool present = token < tokens && bytes > 0;
    copy_16(to + piece_of_x<K>(row, piece), present ? row_at(x.values, token, pitch_of(x.columns)) + column : x.values,
            present ? bytes : 0);
  }
}

/// Requests one producer warp's part of the item of this turn.
template <typename K>
__device__ __forceinline__ void request_item(const Work& args, const Input& x, int tokens, const Ring<K>& ring,
                                             const Pool<K>& pool, const Fetch<K>& fetch, int turn, int producer) {
  const int owner = (turn * K::kGroups) + producer;
  const u32 lead = from_lane(fetch.lead(), owner);
  const std::uint8_t* from = args.matrix.tile(from_lane(fetch.start, owner)) - lead;
  const u32 bytes = from_lane(fetch.bytes(), owner);
  copy_boxes<K>(x, tokens, ring.x(), from_lane(fetch.tile_column, owner), producer);
  const u32 to = from_lane(pool.address(ring, fetch), owner);
#pragma unroll 4
  for (u32 at = lane_index() * 16; at < bytes; at += kWarpSize * 16) stream_16(to + at, from + at, 16);
  arrive_after_copies(ring.full());
  if (lane_index() == 0) ring.tile(producer) = to + lead, arrive(ring.full());
}

template <typename K>
__device__ void produce(const Work& args, const Input& x, Ring<K> ring, int first, int last, int producer) {
  Pool<K> pool;
  keep_full(args, ring, pool, first, last, [&](const Fetch<K>& fetch, int turn) {
    request_item(args, x, args.tokens, ring, pool, fetch, turn, producer);
  });
  commit_copies();
  await_copies<0>();
  ring.await_drained();
}

}  // namespace halfweight::gpu::flat
