// The wide kernel's consumer warps, which decode a word while the tensor cores multiply the one before. A scheduler has
// only two of them, so what counts is how long one warp's instructions wait for each other, and not how many there are.
#pragma once

#include <type_traits>

#include "backend/gpu/kernels/gemm/accumulators.cuh"
#include "backend/gpu/kernels/gemm/wide_epilogue.cuh"
#include "backend/gpu/kernels/gemm/wide_producer.cuh"

namespace halfweight::gpu::wide {

/// The decoder of a bitmap that has been scanned. Its constructor loads all that the addresses of the values depend on.
template <typename D>
class ScannedDecoder {
 public:
  using Word = DenseWord;
  static __device__ u32 prepare(u32 scratch) { return scratch; }

  __device__ __forceinline__ ScannedDecoder(u32 part, int strip, u32 /*scratch*/, format::GroupLayout /*layout*/)
      : decoder_(part + kPivotBytes<D>, strip, pivots_in(part, strip)),
        positions_{decoder_.positions(0), decoder_.positions(1)} {}

  __device__ __forceinline__ void decode(int word, Word& a) const { decoder_.decode(word, a, positions_[word]); }

 private:
  typename D::Decoder decoder_;
  uint2 positions_[format::kWords];
};

/// Takes one consumer warp through its block's items.
template <typename D>
class Consumer {
 public:
  __device__ Consumer(const Arguments& args, Ring boxes, Ring tiles, u32 scratch, int warp, int items)
      : boxes_(boxes),
        tiles_(tiles),
        scratch_(Decoder::prepare(scratch)),
        warp_(warp),
        left_(items),
        tokens_(own_tokens(args)),
        group_layout_(args.matrix.group_layout),
        decoder_(await_tile()) {
    if (kTakesTurns && group() == kGroups - 1) end_turn();
  }

  __device__ __forceinline__ void accumulate(int items, Values& values) {
    u32 held = 0;
#pragma unroll 1
    for (const int stop = left_ - items; left_ > stop;) {
      const Decoder current = decoder_;
      const u32 tile_barrier = tiles_.empty();
      // After the last item, the next decoder is one more for the same tile, and is never used.
      if (--left_ > 0) tiles_.advance();
      typename Decoder::Word first;
      typename Decoder::Word second;
      current.decode(0, first);
      multiply(first, values);
      pass_box(held);
      if constexpr (kHasScanners<D>) decoder_ = await_tile();
      current.decode(1, second);
      multiply(second, values);
      // Only now have the loads from the tile surely ended: they can wait long behind the tensor cores' own.
      if (lane_index() == 0) arrive(tile_barrier);
      if constexpr (!kHasScanners<D>) decoder_ = await_tile();
      pass_box(held);
    }
    await_wgmmas<0>();
    release(held);
    pin(values);
  }

 private:
  using Decoder = std::conditional_t<kHasScanners<D>, ScannedDecoder<D>, typename D::Decoder>;
  /// Whether the warpgroups take turns on the tensor cores, so that they do not both stop to decode at the same time.
  static constexpr bool kTakesTurns = is_bitmap(D::kCodec) || D::kCodec.mask == format::Mask::kThreeLayer;
  static constexpr int kTurnThreads = kGroups * kWarpgroupSize;

  __device__ int group() const { return warp_ / format::kStrips; }
  __device__ void await_turn() const { sync_named(kTurnBarriers + group(), kTurnThreads); }
  __device__ void end_turn() const { arrive_named(kTurnBarriers + ((group() + 1) % kGroups), kTurnThreads); }

  __device__ __forceinline__ Decoder await_tile() const {
    tiles_.await_full();
    return {tiles_.part(group()), warp_ % format::kStrips, scratch_, group_layout_};
  }

  __device__ __forceinline__ void multiply(const typename Decoder::Word& word, Values& values) const {
    boxes_.await_full();
    if constexpr (kTakesTurns) await_turn();
    multiply_fitted<kWideLeastTokens, kWideTile.tokens>(word, values);
    if constexpr (kTakesTurns) end_turn();
  }

  /// Takes the narrowest tensor-core instruction, from `Least` to `Most` tokens wide, that holds the chunk's tokens.
  /// With a whole loop for each width, ptxas would run out of registers for the words in flight.
  template <int Least, int Most>
  __device__ __forceinline__ void multiply_fitted(const typename Decoder::Word& word, Values& values) const {
    constexpr int kMiddle = (Least + Most) / 2 / kWideStep * kWideStep;
    if constexpr (Least == Most) {
      multiply_word<D::kType, Most>(values, word, boxes_.data());
    } else if (tokens_ > kMiddle) {
      multiply_fitted<kMiddle + kWideStep, Most>(word, values);
    } else {
      multiply_fitted<Least, kMiddle>(word, values);
    }
  }

  /// Waits until the word before the last has been multiplied, which frees its registers and its box. `held` is that
  /// box's barrier, or 0, and becomes the last word's.
  __device__ __forceinline__ void pass_box(u32& held) {
    await_wgmmas<1>();
    release(held);
    held = boxes_.empty();
    boxes_.advance();
  }

  static __device__ void release(u32 barrier) {
    if (barrier != 0 && lane_index() < kWideBlocks) arrive_in(lane_index(), barrier);
  }

  Ring boxes_;
  Ring tiles_;
  u32 scratch_;
  int warp_;
  int left_;
  int tokens_;
  format::GroupLayout group_layout_;
  Decoder decoder_;
};

template <typename D>
__device__ __forceinline__ void consume(const Arguments& args, Consumer<D> consumer, Items items, int warp,
                                        u32 staging) {
  const int band_items = args.schedule.items_per_band;
#pragma unroll 1
  for (int item = items.first, band = item / band_items; item < items.last; ++band) {
    BandEpilogue<D> epilogue(args, band, warp, staging);
    const int end = min(items.last, (band + 1) * band_items);
    Values values = {};
    consumer.accumulate(end - item, values);
    epilogue.deliver(values, item == band * band_items);
    item = end;
  }
}

}  // namespace halfweight::gpu::wide
