// The warps that fill the ring of prefill attention. They follow the block's items and their page tables, and share out
// the pages of each tile.
#pragma once

#include "backend/gpu/kernels/attention/kv_cache.cuh"
#include "backend/gpu/kernels/attention/prefill_tiles.cuh"
#include "backend/gpu/kernels/common/ptx/bulk.cuh"

namespace halfweight::gpu {

/// How many arrivals make a stage full: one for each warp, but one for each thread where copies arrive by themselves.
__device__ inline int full_arrivals(CacheType cache) {
  return kKernelSet == KernelSet::kAmpere && cache == CacheType::kHalf ? kWarpgroupSize : kProducerWarps;
}

template <DType T, int D>
class Producer {
 public:
  __device__ explicit Producer(const PrefillArguments& args) : args_(args) {}

  __device__ __forceinline__ void run() {
    if (args_.cache_type == CacheType::kFp8) {
      walk<CacheType::kFp8>();
      await_copies<0>();
#pragma unroll 1
      for (u32 turn = turn_ - kLag; turn < turn_; ++turn) widen(turn);
    } else {
      walk<CacheType::kHalf>();
    }
    // The consumers' waits have no deadline of their own, so this one stands in for them to the end.
    await_phase(ring_.empty(turn_ - 1), ring_.parity(turn_ - 1));
  }

 private:
  using Layout = Tile<D>;
  static constexpr int kWarpPages = ceil_div(+Layout::kPages, +kProducerWarps);
  /// FP8 levels are widened this many turns after their copies start. No item has fewer turns.
  static constexpr int kLag = Layout::kStages >= 6 ? 2 : 1;

  struct Page {
    int head_page;
    /// How many tokens the queries can see from the start of this page on.
    int tokens;
  };

  [[nodiscard]] __device__ bool has_pages() const { return Layout::kPages >= kProducerWarps || warp_ < Layout::kPages; }
  /// The index in a tile of one of this warp's pages.
  [[nodiscard]] __device__ int page_index(int i) const { return (warp_ * kWarpPages) + i; }
  [[nodiscard]] __device__ u32 page_box(u32 turn, int i, int box) const {
    return ring_.tile(turn) + (page_index(i) * Layout::kPageBoxBytes) + (box * Layout::kBoxBytes);
  }

  template <CacheType C>
  __device__ __forceinline__ void walk() {
#pragma unroll 1
    for (int index = uniform(args_.list.starts[blockIdx.x]); index < uniform(args_.list.starts[blockIdx.x + 1]);
         ++index) {
      const PrefillItem item = args_.list.items[index];
      const int newest = item.queries.position_of(item.queries.count - 1);
      const KeyTiles tiles = item.keys(args_.window, Layout::kKeys);
#pragma unroll 1
      for (int tile = 0; tile < tiles.count; ++tile) {
        Page pages[kWarpPages];
#pragma unroll
        for (int i = 0; i < kWarpPages; ++i) {
          // Past the newest key, its page is repeated. Those scores are masked.
          const int first = tiles.first_key + (tile * Layout::kKeys) + (page_index(i) * kPageTokens);
          const int entry = min(first, newest) / kPageTokens;
          const TokenRow& token = item.queries.token;
          const int page = args_.reads_copy ? token.pages + entry : page_at(args_.tables, token, entry);
          pages[i] = {KvCache<C>(args_).head_page(page, item.queries.kv_head), newest + 1 - first};
        }
#pragma unroll 1
        for (int which = kKeyVector; which <= kValueVector; ++which, ++turn_) {
          await_phase(ring_.empty(turn_), ring_.parity(turn_) ^ 1U);
          if constexpr (C == CacheType::kFp8) {
            fetch_levels(pages, which);
            await_copies<kLag>();
            if (turn_ >= kLag) widen(turn_ - kLag);
          } else {
            fetch_halves(pages, which);
          }
        }
      }
    }
  }

  /// Channels past the pitch arrive as zeros.
  __device__ __forceinline__ void fetch_halves(const Page (&pages)[kWarpPages], int which) const {
#ifdef HALFWEIGHT_AMPERE
    constexpr int kRowPieces = D / 8;
    static_assert(kWarpPages == 1);
    const KvCache<CacheType::kHalf> cache(args_);
    const int piece = lane_index() % kRowPieces;
    const Half* from = cache.first_piece(pages[0].head_page, piece);
#pragma unroll 4
    for (int row = lane_index() / kRowPieces; has_pages() && row < kPageTokens; row += kWarpSize / kRowPieces) {
      cache.copy_piece<false>(page_box(turn_, 0, piece / 8) + swizzled(row, piece % 8), from,
                              CacheLayout::row(which, row), cache.has_piece(piece));
    }
    arrive_after_copies(ring_.full(turn_));
#else
    int head_pages[kWarpPages];
#pragma unroll
    for (int i = 0; i < kWarpPages; ++i) head_pages[i] = uniform(pages[i].head_page);
    if (lane_index() == 0) {
      arrive_expecting(ring_.full(turn_), Layout::kBytes / kProducerWarps);
#pragma unroll
      for (int i = 0; i < kWarpPages * Layout::kBoxes; ++i) {
        const int page = i / Layout::kBoxes;
        const int box = i % Layout::kBoxes;
        copy_box(page_box(turn_, page, box), args_.cache_map,
                 {box * kBoxColumns, which * kPageTokens, head_pages[page]}, ring_.full(turn_));
      }
    }
    sync_warp();
#endif
  }

  // Levels are widened in place. A lane copies 16 of them to where the first eight will lie once they are widened, so
  // no lane touches another's memory. In each box of a page, it has one such piece of two rows.

  static __device__ int row_of(int half) { return (lane_index() / 4) + (8 * half); }
  [[nodiscard]] __device__ u32 piece_at(u32 turn, int i, int box, int half) const {
    return page_box(turn, i, box) + swizzled(row_of(0), lane_index() % 4 * 2) + (half * kSwizzleGroupBytes);
  }

  __device__ __forceinline__ void fetch_levels(const Page (&pages)[kWarpPages], int which) const {
    const KvCache<CacheType::kFp8> cache(args_);
#pragma unroll
    for (int i = 0; i < kWarpPages; ++i) {
      if (!has_pages()) break;
#pragma unroll
      for (int box = 0; box < Layout::kBoxes; ++box) {
        const int piece = (4 * box) + (lane_index() % 4);
        const std::uint8_t* from = cache.first_piece(pages[i].head_page, piece);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          cache.copy_piece<false>(piece_at(turn_, i, box, half), from, (which * kPageTokens) + row_of(half),
                                  cache.has_piece(piece));
        }
      }
      if (lane_index() == 0) {
        cache.copy_scales(ring_.scales(turn_) + (page_index(i) * kPageTokens), pages[i].head_page, which,
                          pages[i].tokens);
      }
    }
    commit_copies();
  }

  __device__ __forceinline__ void widen(u32 turn) const {
    sync_warp();
#pragma unroll
    for (int i = 0; i < kWarpPages * Layout::kBoxes; i += kBoxesAtOnce) {
      if (has_pages()) widen_boxes(turn, i / Layout::kBoxes, i % Layout::kBoxes);
    }
    fence_bulk_copies();
    sync_warp();
    if (lane_index() == 0) arrive(ring_.full(turn));
  }

  static constexpr int kBoxesAtOnce = Layout::kBoxes > 1 ? 2 : 1;

  __device__ __forceinline__ void widen_boxes(u32 turn, int page, int first_box) const {
    uint4 levels[2 * kBoxesAtOnce];
    u32 multipliers[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 code = shared_at<std::uint8_t>(ring_.scales(turn) + (page_index(page) * kPageTokens) + row_of(half));
      multipliers[half] = level_multipliers<T, 0, 0>(code);
    }
#pragma unroll
    for (int i = 0; i < 2 * kBoxesAtOnce; ++i) {
      levels[i] = shared_at<uint4>(piece_at(turn, page, first_box + (i / 2), i % 2));
    }
#pragma unroll
    for (int i = 0; i < 2 * kBoxesAtOnce; ++i) {
      const u32 first = piece_at(turn, page, first_box + (i / 2), i % 2);
      shared_at<uint4>(first) = widen_eight<T>(levels[i].x, levels[i].y, multipliers[i % 2]);
      shared_at<uint4>(first ^ 16U) = widen_eight<T>(levels[i].z, levels[i].w, multipliers[i % 2]);
    }
  }

  const PrefillArguments& args_;
  TileRing<D> ring_;
  int warp_ = warp_index() - kConsumerWarps;
  u32 turn_ = 0;
};

}  // namespace halfweight::gpu
