// The flat kernel's consumer warps, which decode, multiply and write the partial sums.
#pragma once

#include "backend/gpu/linear/flat_ring.cuh"

namespace halfweight::gpu::flat {

/// One consumer warp's way through its block's items.
template <typename K>
class Consumer {
 public:
  __device__ Consumer(const Ring<K>& ring, int warp, int items)
      : ring_(ring), warp_(warp), left_(items), decoder_(await_tile()) {}

  __device__ __forceinline__ void accumulate(int items, typename K::Sums& sums) {
    u32 held = 0;
#pragma unroll 1
    for (int i = 0; i < items; ++i) {
      const Ring<K> stage = ring_;
      const Decoder current = decoder_;
      // After the last item, the next decoder is one more for the same tile, and is never used.
      if (--left_ > 0) ring_.advance();
      Word first;
      Word second;
      current.decode(0, first);
      if constexpr (K::kOverlaps) {
        sums.await();
        if (i > 0) release(held);
        sums.add(first, stage.x());
        current.decode(1, second);
        sums.await();
        release(stage.empty(0));
        await_phase(stage.full(1), stage.parity());
        sums.add(second, stage.x() + K::kBoxBytes);
        held = stage.empty(1);
      } else {
        sums.add(first, stage.x());
        sums.await();
        if constexpr (K::kLooksAhead) decoder_ = await_tile();
        current.decode(1, second);
        sums.add(second, stage.x() + K::kBoxBytes);
        sums.await();
        release(stage.empty());
      }
      if constexpr (!K::kLooksAhead) decoder_ = await_tile();
    }
    if constexpr (K::kOverlaps) sums.await(), release(held);
    sums.finish();
  }

 private:
  using Decoder = StripDecoder<K::kCodec>;

  __device__ __forceinline__ Decoder await_tile() const {
    await_phase(ring_.full(), ring_.parity());
    return {ring_.tile(warp_ / format::kStrips), warp_ % format::kStrips, lane_index()};
  }

  static __device__ void release(u32 barrier) {
    if (lane_index() == 0) arrive(barrier);
  }

  Ring<K> ring_;
  int warp_;
  int left_;
  Decoder decoder_;
};

template <typename K>
__device__ __forceinline__ void consume(const Arguments& args, const Ring<K>& ring, int first, int last, int warp) {
  constexpr int kBandRows = K::kGroups * format::kTileRows;
  const int lane = lane_index();
  const int group = warp / format::kStrips;
  const int row = (warp % format::kStrips * format::kStepSize) + (lane / 4);
  int panel = first / args.split.items_per_panel;
  Consumer<K> consumer(ring, warp, last - first);

  for (int item = first; item < last; ++panel) {
    float scales[2] = {1, 1};
    if constexpr (format::is_12_bit(K::kCodec)) {
      const float* tile_scales = args.matrix.scales + (tile_row_of<K>(args, panel, group) * format::kTileRows);
      scales[0] = tile_scales[row], scales[1] = tile_scales[row + 8];
    }
    const int items = min(last, (panel + 1) * args.split.items_per_panel) - item;
    typename K::Sums sums;
    consumer.accumulate(items, sums);
    item += items;

    const int tokens = args.tokens - (panel % args.split.chunks * K::kTokens) - (lane % 4 * 2);
    float* out = args.partials + ((u64{blockIdx.x} + panel) * kBandRows * K::kTokens) + (lane % 4 * 2 * kBandRows) +
                 (group * format::kTileRows) + row;
#pragma unroll
    for (int i = 0; i < K::Sums::kValues; ++i) {
      const int token = (i / 4 * 8) + (i % 2);
      if (token < tokens) out[(token * kBandRows) + (i / 2 % 2 * 8)] = sums.values[i] * scales[i / 2 % 2];
    }
  }
}

}  // namespace halfweight::gpu::flat
