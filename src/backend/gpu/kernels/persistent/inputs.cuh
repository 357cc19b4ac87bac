// The warps of the persistent kernel that bring x from its mailboxes into the ring. They take the items in turn.
#pragma once

#include "backend/gpu/kernels/persistent/block.cuh"

namespace halfweight::gpu::persistent {

/// Waits until the stage's x may be overwritten, which the release of the next stage's tiles shows.
__device__ __forceinline__ void await_free_input(flat::Ring<Any> ring) {
  ring.advance();
  await_phase<true>(ring.empty(), ring.parity() ^ 1U);
  sync_warp();
}

/// Hands the stage's x, which this warp has written, to the consumers.
__device__ __forceinline__ void publish_input(const flat::Ring<Any>& ring, int lane) {
  sync_warp();
  if (lane == 0) arrive(ring.full(1));
}

/// Stores a token's consecutive pairs of values, from the place that `pair_of_x` gives for the first.
template <int Count>
__device__ __forceinline__ void store_pairs(u32 to, const u32 (&pairs)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) shared_at<u32>(to + (i * sizeof(uint4))) = pairs[i];
}

/// One warp's way through its items of a task.
struct InputCursor {
  int item;
  /// The item's column of tiles.
  int column;
  /// The count of warps that take turns.
  int warps;

  __device__ void advance(const Task& task) {
    item += warps, column += warps;
#pragma unroll 1
    while (column >= task.gemm.schedule.items_per_band) column -= task.gemm.schedule.items_per_band;
  }
};

/// Waits for the x of the warp's next items, and puts it in their stages. One load brings two tokens of an item, and
/// four loads share a trip to L2, so with few tokens that trip serves several items.
__device__ __forceinline__ void fetch_input(const Task& task, flat::Ring<Any>& ring, InputCursor& cursor, int last) {
  constexpr int kLoads = 4;
  constexpr int kTokensInLoad = kWarpSize / flat::kRowPieces;
  static_assert(kLoads * kTokensInLoad == kPersistentTile.tokens);
  const int lane = fresh_lane_index();
  const int piece = lane % flat::kRowPieces;
  // Load i is number `i & last_load` of its item.
  const int last_load = task.gemm.tokens <= kTokensInLoad ? 0 : (task.gemm.tokens <= 2 * kTokensInLoad ? 1 : 3);
  const auto token = [&](int i) { return ((i & last_load) * kTokensInLoad) + (lane / flat::kRowPieces); };

  int item = cursor.item;
  int offsets[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int column = (cursor.column * format::kTileColumns) + (8 * piece);
    const bool wanted = cursor.item < last && token(i) < task.gemm.tokens && column < task.columns;
    offsets[i] = wanted ? (token(i) * task.columns) + column : -1;
    if ((i & last_load) == last_load && cursor.item < last) cursor.advance(task);
  }

  uint4 pieces[kLoads][1] = {};
  const auto look = [&] {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const auto offset = static_cast<int>(opaque(offsets[i]));
      peek(pieces[i][0], reinterpret_cast<const uint4*>(task.x + offset), offset >= 0);
    }
  };
  // Each turn stores the first piece, and moves the others up.
#pragma unroll 1
  for (int i = 0; item < cursor.item; ++i) {
    if ((i & last_load) == 0) await_free_input(ring);
    Deadline deadline;
    for (bool looks = i == 0; looks || __all_sync(kAllLanes, all_arrived(pieces[0])) == 0; looks = false) {
      look();
      deadline.check();
    }
    const uint4 found = pieces[0][0];
    store_pairs(ring.x() + pair_of_x(token(i), 8 * piece), {found.x, found.y, found.z, found.w});
    if ((i & last_load) == last_load) {
      publish_input(ring, lane);
      if (item == 0) stamp(task.gemm_stamp);
      ring.advance(cursor.warps);
      item += cursor.warps;
    }
#pragma unroll
    for (int j = 0; j + 1 < kLoads; ++j) pieces[j][0] = pieces[j + 1][0], offsets[j] = offsets[j + 1];
    offsets[kLoads - 1] = -1;
    sync_warp();
  }
}

/// The same for one item of a matrix with a column order. A lane gathers four columns of each token, from the words
/// that hold them.
__device__ __forceinline__ void fetch_reordered_input(const Task& task, const flat::Ring<Any>& ring, int tile_column) {
  const int lane = fresh_lane_index();
  const int column = (tile_column * format::kTileColumns) + (4 * lane);
  const int tokens = column < task.columns ? task.gemm.tokens : 0;
  const uint4 sources = tokens > 0 ? __ldg(reinterpret_cast<const uint4*>(task.column_order + column)) : uint4{};
  await_free_input(ring);
  const auto* const x = reinterpret_cast<const u32*>(task.x);
  uint4 words[kMaxReorderedTokens] = {};
  for (Deadline deadline;; deadline.check()) {
#pragma unroll
    for (int token = 0; token < kMaxReorderedTokens; ++token) {
      const auto look = [&](u32& to, u32 source) {
        peek(to, x + (((token * task.columns) + source) / 2), token < tokens);
      };
      look(words[token].x, sources.x), look(words[token].y, sources.y);
      look(words[token].z, sources.z), look(words[token].w, sources.w);
    }
    if (__all_sync(kAllLanes, all_arrived(words)) != 0) break;
    // Until x begins to arrive, watching one word leaves L2 to those who are still at work.
    for (float word = 0; __all_sync(kAllLanes, try_receive(word, x)) == 0;) deadline.check();
  }
  // Joins the halves of two words that hold the given columns.
  const auto pair = [](u32 first, u32 second, u32 first_source, u32 second_source) {
    return permute(first, second, 0x5410 + (first_source % 2 * 0x0022) + (second_source % 2 * 0x2200));
  };
#pragma unroll
  for (int token = 0; token < kMaxReorderedTokens; ++token) {
    const uint4 found = words[token];
    store_pairs(ring.x() + pair_of_x(token, 4 * lane),
                {pair(found.x, found.y, sources.x, sources.y), pair(found.z, found.w, sources.z, sources.w)});
  }
  publish_input(ring, lane);
}

__device__ inline void fetch_inputs(const Arguments& args, Walker walker, int turn, int warps) {
  walker.place.stage = turn;
#pragma unroll 1
  for (int i = 0; i < args.count; ++i) {
    const Task& task = args.tasks[i];
    const Split split(task.gemm.schedule);
    flat::Ring<Any> ring = walker.ring<Any>(task);
    InputCursor cursor{
        .item = split.first + turn, .column = (split.first + turn) % task.gemm.schedule.items_per_band, .warps = warps};
#pragma unroll 1
    while (cursor.item < split.last) {
      if (task.column_order == nullptr) {
        fetch_input(task, ring, cursor, split.last);
      } else {
        fetch_reordered_input(task, ring, cursor.column);
        if (cursor.item == 0) stamp(task.gemm_stamp);
        ring.advance(cursor.warps);
        cursor.advance(task);
      }
      sync_warp();
    }
    turn = cursor.item - split.last;
    walker.place = ring.place();
  }
}

}  // namespace halfweight::gpu::persistent
