// The work list of prefill attention, which takes prompts and drafts. The host makes it for each step, and uploads it
// with the step's other tables, so that one graph serves steps of any lengths.
//
// The queries of a segment that share a KV head are numbered token by token, and within a token head by head. A block
// takes them `kTileQueries` at a time, so it reads each key once for all heads, and a short draft reads its context
// once.
#pragma once

#include <span>
#include <vector>

#include "backend/gpu/kernels/common/step_tables.h"

namespace halfweight::gpu {

inline constexpr int kTileQueries = 128;

/// Up to `kTileQueries` consecutive queries of one segment and one KV head.
struct QueryTile {
  static constexpr unsigned kInverseBits = 22;

  /// The row of the first query, and a copy of it.
  int row = 0;
  TokenRow token;
  int kv_head = 0;
  /// How many of that row's queries the tile before has.
  int skipped = 0;
  int count = 0;
  /// The heads that share a KV head, and 2^kInverseBits over that, rounded up. It spares the kernel its divisions.
  int group = 1;
  unsigned inverse_group = 1U << kInverseBits;

  /// How many rows after the first a query of the tile lies.
  [[nodiscard]] HALFWEIGHT_SHARED int token_of(int query) const {
    return static_cast<int>((static_cast<unsigned>(skipped + query) * inverse_group) >> kInverseBits);
  }
  [[nodiscard]] HALFWEIGHT_SHARED int head_of(int query) const {
    return ((kv_head - token_of(query)) * group) + skipped + query;
  }
  [[nodiscard]] HALFWEIGHT_SHARED int position_of(int query) const { return token.position + token_of(query); }
};

/// `QueryTile::token_of` is exact up to this many heads for each KV head.
inline constexpr int kMaxGroup = 1024;

/// Consecutive tiles of keys. The first starts with a page.
struct KeyTiles {
  int first_key = 0;
  int count = 0;
};

inline constexpr int kNoPartial = -1;

/// What a block does in one go: a tile of queries against all the keys that they see, or against one split of those.
struct PrefillItem {
  QueryTile queries;
  /// The split runs from `from / parts` to `to / parts` of the keys. As fractions, they serve layers of any window.
  int from = 0;
  int to = 1;
  int parts = 1;
  /// Which of the step's partial results a split writes.
  int partial = kNoPartial;

  /// There is always a tile. A split that is left without keys gets the tile after the last, which is all masked.
  [[nodiscard]] HALFWEIGHT_SHARED KeyTiles keys(int window, int tile_keys) const {
    const int oldest = window > 0 ? queries.token.position + 1 - window : 0;
    const int first = oldest > 0 ? oldest / kPageTokens * kPageTokens : 0;
    const int tiles = ceil_div(queries.position_of(queries.count - 1) + 1 - first, tile_keys);
    if (partial == kNoPartial) return {first, tiles};
    const auto begin = static_cast<int>(std::int64_t{tiles} * from / parts);
    const auto end = static_cast<int>(std::int64_t{tiles} * to / parts);
    return begin < end ? KeyTiles{first + (begin * tile_keys), end - begin} : KeyTiles{first + (tiles * tile_keys), 1};
  }
};

/// A tile of queries whose keys were split, and its consecutive partial results.
struct MergeItem {
  QueryTile queries;
  int first_partial = 0;
  int partials = 0;
};

/// Each block ends at most one split early, so a list has at most one merge and two partial results for each block.
inline constexpr int kPartialsPerBlock = 2;

struct PrefillList {
  /// Block b does the items from `starts[b]` up to `starts[b + 1]`.
  std::vector<int> starts;
  std::vector<PrefillItem> items;
  std::vector<MergeItem> merges;
};

struct PrefillSegment {
  int row = 0;
  TokenRow token;
  int count = 0;
};

struct PrefillProblem {
  std::span<const PrefillSegment> segments;
  int kv_heads = 0;
  int group = 0;
  /// The widest window of any layer, or 0.
  int window = 0;
  int blocks = 0;
  bool may_split = false;
};

/// Deals the work out so that all blocks end together.
PrefillList list_prefill(const PrefillProblem& problem);

struct PrefillCounts {
  int merges = 0;
  /// The segments that take prefill attention have the first this many entries of each page table.
  int pages = 0;
};

/// Where a step's list lies in its tables. Its items follow the page tables, since the size of both varies.
struct PrefillTables {
  PrefillCounts* counts = nullptr;
  int* starts = nullptr;
  MergeItem* merges = nullptr;
  /// `starts` counts from here, where the page tables begin.
  PrefillItem* items = nullptr;

  PrefillTables(const StepTables& tables, const StepShape& shape)
      : counts(reinterpret_cast<PrefillCounts*>(tables.prefill)),
        starts(reinterpret_cast<int*>(counts + 1)),
        merges(reinterpret_cast<MergeItem*>(starts + shape.prefill_blocks + 1)),
        items(reinterpret_cast<PrefillItem*>(tables.pages)) {}

  /// The size of all but the items.
  static std::size_t fixed_bytes(const StepShape& shape) {
    if (shape.prefill_blocks == 0) return 0;
    return sizeof(PrefillCounts) + ((shape.prefill_blocks + 1) * sizeof(int)) +
           (shape.merges ? shape.prefill_blocks * sizeof(MergeItem) : 0);
  }
};

}  // namespace halfweight::gpu
