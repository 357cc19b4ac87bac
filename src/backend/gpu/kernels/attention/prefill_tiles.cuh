// The ring of key and value tiles in prefill attention, and the producers that fill it on Ampere and on Hopper.
#pragma once

#include "backend/gpu/kernels/attention/kv_cache.cuh"
#include "backend/gpu/kernels/common/ptx/bulk.cuh"
#include "backend/gpu/kernels/common/ptx/warpgroup.cuh"
#include "backend/gpu/kernels/sync/barrier.cuh"

namespace halfweight::gpu {
namespace {

constexpr int kStages = 3;

template <int D>
struct Tile {
  /// The widest heads leave few registers for scores, and Ampere has 32 KB for a stage.
  static constexpr int kKeys = D > 128 ? 32 : kKernelSet == KernelSet::kHopper ? 128 : 64;
  static constexpr int kPages = kKeys / kPageTokens;
  static constexpr int kBoxes = D / kBoxColumns;
  static constexpr int kBoxBytes = kKeys * kSwizzleBytes;
  static constexpr int kValuesAt = kBoxes * kBoxBytes;
  static constexpr int kBytes = 2 * kValuesAt;
};

template <int D>
struct Work {
  PrefillItem item;
  TokenRow token;
  int window;
  int first_key;
  int end_key;
  u32 tiles;
  u32 barriers;

  __device__ int turns() const { return ceil_div(end_key - first_key, +Tile<D>::kKeys); }
  __device__ int key(int turn) const { return first_key + (turn * Tile<D>::kKeys); }
  __device__ u32 tile(int turn) const { return tiles + (turn % kStages * Tile<D>::kBytes); }
  __device__ u32 full(int turn) const { return barriers + (turn % kStages * kBarrierBytes); }
  __device__ u32 empty(int turn) const { return full(turn) + (kStages * kBarrierBytes); }

  /// The head page for one of a tile's pages. Past the segment's end it repeats the last page, whose scores are masked.
  __device__ int head_page(const AttentionArguments& args, int turn, int page) const {
    const int position = min(key(turn) + (page * kPageTokens), end_key - 1);
    return KvCache(args).head_page(token, position, static_cast<int>(blockIdx.x) / args.shape.group());
  }
  static __device__ u32 parity(int turn) { return turn / kStages % 2; }
};

#ifdef HALFWEIGHT_AMPERE
constexpr int kFullArrivals = kWarpgroupSize;

struct Arguments : AttentionArguments {
  explicit Arguments(const AttentionArguments& args) : AttentionArguments(args) {}
};

/// A warp fetches a page. Channels past the pitch arrive as zeros.
template <int D>
__device__ void produce(const Arguments& args, const Work<D>& work, int producer) {
  using Layout = Tile<D>;
  static_assert(Layout::kPages <= kWarpgroupSize / kWarpSize);
  constexpr int kRowPieces = D / 8;
  const KvCache cache(args);
  const int piece = lane_index() % kRowPieces;
  for (int turn = 0; turn < work.turns(); ++turn) {
    const auto* from = cache.first_piece(work.head_page(args, turn, producer), piece);
    await_phase(work.empty(turn), work.parity(turn) ^ 1U);
    const u32 to = work.tile(turn) + (piece / 8 * Layout::kBoxBytes) + (producer * kPageTokens * kSwizzleBytes);
#pragma unroll 4
    for (int row = lane_index() / kRowPieces; producer < Layout::kPages && row < 2 * kPageTokens;
         row += kWarpSize / kRowPieces) {
      cache.copy_piece<false>(to + (row / kPageTokens * Layout::kValuesAt) + swizzled(row % kPageTokens, piece % 8),
                              from, row, cache.has_piece(piece));
    }
    arrive_after_copies(work.full(turn));
  }
  commit_copies();
  await_copies<0>();
}
#else
constexpr int kFullArrivals = 1;

struct Arguments : AttentionArguments {
  explicit Arguments(const AttentionArguments& args)
      : AttentionArguments(args), cache_map(KvCache(args).tensor_map()) {}

  CUtensorMap cache_map;
};

/// A lane fetches the keys or the values of one page.
template <int D>
__device__ void produce(const Arguments& args, const Work<D>& work, int producer) {
  if (producer > 0) return;
  using Layout = Tile<D>;
  const int lane = lane_index();
  for (int turn = 0; turn < work.turns(); ++turn) {
    const int page = work.head_page(args, turn, lane / 2);
    await_phase(work.empty(turn), work.parity(turn) ^ 1U);
    if (lane == 0) arrive_expecting(work.full(turn), Layout::kBytes);
    sync_warp();
    if (lane < 2 * Layout::kPages) {
      const u32 to = work.tile(turn) + (lane % 2 * Layout::kValuesAt) + (lane / 2 * kPageTokens * kSwizzleBytes);
#pragma unroll
      for (int box = 0; box < Layout::kBoxes; ++box) {
        copy_box(to + (box * Layout::kBoxBytes), args.cache_map, {box * kBoxColumns, lane % 2 * kPageTokens, page},
                 work.full(turn));
      }
    }
    sync_warp();
  }
}
#endif

}  // namespace
}  // namespace halfweight::gpu
