// The wide kernel's consumer warps, which decode a word while the tensor cores multiply the one before. A scheduler has
// only two of them, so what counts is how long one warp's instructions wait for each other, and not how many there are.
#pragma once

#include "backend/gpu/kernels/gemm/accumulators.cuh"
#include "backend/gpu/kernels/gemm/wide_epilogue.cuh"
#include "backend/gpu/kernels/gemm/wide_producer.cuh"

namespace halfweight::gpu::wide {

/// The step between the widths among which one kernel chooses as it goes. Finer ones would cost more in branches.
inline constexpr int kWidthStep = 32;

/// Takes the narrowest width from `Least` to `Most` that holds the tokens.
template <DType T, int Least, int Most, typename Word>
__device__ __forceinline__ void multiply_fitted(float* values, const Word& a, u32 box, int tokens) {
  constexpr int kMiddle = (Least + Most) / 2 / kWidthStep * kWidthStep;
  if constexpr (Least == Most) {
    multiply_word<T, Most>(values, a, box);
  } else if (tokens > kMiddle) {
    multiply_fitted<T, kMiddle + kWidthStep, Most>(values, a, box, tokens);
  } else {
    multiply_fitted<T, Least, kMiddle>(values, a, box, tokens);
  }
}

/// A consumer warp's place in the two rings.
struct Feed {
  Ring boxes;
  Ring tiles;
  int warp;

  __device__ int group() const { return warp / format::kStrips; }
  __device__ int strip() const { return warp % format::kStrips; }

  /// Each takes the `empty` barrier of a stage, or 0 for none. Both blocks' producers write to a box.
  static __device__ void release_box(u32 barrier) {
    if (barrier != 0 && lane_index() < kWideBlocks) arrive_in(lane_index(), barrier);
  }
  static __device__ void release_tile(u32 barrier) {
    if (barrier != 0 && lane_index() == 0) arrive(barrier);
  }
};

/// The boxes of an item's two words. Those of a segment's last item stay with the consumers for its epilogue.
struct ItemBoxes {
  u32 data[format::kWords] = {};
  u32 barriers[format::kWords] = {};

  /// Notes the ring's stage as the word's, and moves on.
  __device__ void take(int word, Ring& boxes) {
    data[word] = boxes.data();
    barriers[word] = boxes.empty();
    boxes.advance();
  }
};

/// Multiplies a warp's strips of any codec but a bitmap, by chunks of up to `N` tokens.
template <typename D, int N>
class Consumer {
 public:
  __device__ Consumer(const Arguments& args, Feed& feed, u32 scratch)
      : feed_(feed),
        scratch_(Decoder::prepare(scratch)),
        tokens_(uniform(own_tokens(args))),
        group_layout_(args.matrix.group_layout) {
    if (kTakesTurns && feed.group() == kGroups - 1) end_turn();
  }

  /// Adds a segment's products to `values`.
  __device__ __forceinline__ ItemBoxes accumulate(int items, Values<N>& values) {
    ItemBoxes boxes;
    Decoder decoder = await_tile();
#pragma unroll 1
    do {
      const u32 tile_barrier = feed_.tiles.empty();
      feed_.tiles.advance();
      typename Decoder::Word first;
      typename Decoder::Word second;
      decoder.decode(0, first);
      multiply(first, values);
      await_wgmmas<1>();
      Feed::release_box(boxes.barriers[1]);
      boxes.take(0, feed_.boxes);
      decoder.decode(1, second);
      multiply(second, values);
      // Only now have the loads from the tile surely ended: they can wait long behind the tensor cores' own.
      if (lane_index() == 0) arrive(tile_barrier);
      if (--items > 0) decoder = await_tile();
      await_wgmmas<1>();
      Feed::release_box(items > 0 ? boxes.barriers[0] : 0);
      boxes.take(1, feed_.boxes);
    } while (items > 0);
    await_wgmmas<0>();
    pin(values);
    return boxes;
  }

 private:
  using Decoder = typename D::Decoder;
  /// Whether the warpgroups take turns on the tensor cores, so that they do not both stop to decode at the same time.
  static constexpr bool kTakesTurns = D::kCodec.mask == format::Mask::kThreeLayer;
  static constexpr int kNarrowest = has_every_width(D::kCodec, D::kType) ? N : round_up(kWideLeastTokens, kWidthStep);

  __device__ void await_turn() const { sync_named(kTurnBarriers + feed_.group(), kConsumerThreads); }
  __device__ void end_turn() const { arrive_named(kTurnBarriers + ((feed_.group() + 1) % kGroups), kConsumerThreads); }

  __device__ __forceinline__ Decoder await_tile() const {
    feed_.tiles.await_full();
    return {feed_.tiles.part(feed_.group()), feed_.strip(), scratch_, group_layout_};
  }

  __device__ __forceinline__ void multiply(const typename Decoder::Word& word, Values<N>& values) const {
    feed_.boxes.await_full();
    if constexpr (kTakesTurns) await_turn();
    multiply_fitted<D::kType, kNarrowest, N>(values, word, feed_.boxes.data(), tokens_);
    if constexpr (kTakesTurns) end_turn();
  }

  Feed& feed_;
  u32 scratch_;
  int tokens_;
  format::GroupLayout group_layout_;
};

/// A bitmap takes so long to decode that each branch, and each wait for shared memory, would leave the tensor cores
/// idle. So each word has one straight run of instructions, which multiplies that word, decodes the next, loads the
/// values of the one after that, and tests the barriers that the next run needs. One branch after it takes care of
/// outliers and of stages that are late.
template <typename D, int N>
  requires kHasScanners<D>
class Consumer<D, N> {
 public:
  __device__ Consumer(const Arguments& /*args*/, Feed& feed, u32 /*scratch*/) : feed_(feed) {}

  __device__ __forceinline__ ItemBoxes accumulate(int items, Values<N>& values) {
    ItemBoxes boxes;
    feed_.tiles.await_full();
    Strip strip(feed_);
    DenseWord first;
    DenseWord second;
    Windows windows;
    strip.decoder.decode(0, first);
#pragma unroll
    for (int j = 0; j < format::kStepsPerWord; ++j) windows[j] = strip.load(1, j);
    // The ring of tiles is an item ahead. At the last item it stays, and that tile is decoded once more, in vain.
    feed_.tiles.advance(items > 1);
    feed_.tiles.await_full();
    feed_.boxes.await_full();
#pragma unroll 1
    do {
      --items;
      const Strip next(feed_);
      const u32 held = boxes.barriers[1];
      boxes.take(0, feed_.boxes);
      start(values, first, boxes.data[0], held);
      bool is_ready = feed_.boxes.is_full();
      finish(values, first, boxes.data[0], [&](int j) {
        strip.decoder.decode_step(1, j, windows[j], second[j]);
        windows[j] = next.load(0, j);
      });
      if (is_delayed(is_ready, strip.decoder.needs_patch(1))) {
        strip.decoder.patch(1, second);
        feed_.boxes.await_full();
      }

      boxes.take(1, feed_.boxes);
      feed_.tiles.advance(items > 1);
      start(values, second, boxes.data[1], items > 0 ? boxes.barriers[0] : 0);
      const bool has_box = feed_.boxes.is_full();
      is_ready = feed_.tiles.is_full() && has_box;
      finish(values, second, boxes.data[1], [&](int j) {
        next.decoder.decode_step(0, j, windows[j], first[j]);
        windows[j] = next.load(1, j);
      });
      Feed::release_tile(items > 0 ? strip.barrier : 0);
      strip = next;
      if (is_delayed(is_ready, strip.decoder.needs_patch(0))) {
        strip.decoder.patch(0, first);
        if (items > 0) feed_.boxes.await_full(), feed_.tiles.await_full();
      }
    } while (items > 0);
    await_wgmmas<0>();
    pin(values);
    Feed::release_tile(strip.barrier);
    feed_.tiles.advance();
    return boxes;
  }

 private:
  using Decoder = typename D::Decoder;
  using Windows = typename Decoder::Window[format::kStepsPerWord];

  /// The warp's strip of a tile that has been scanned, with all that the addresses of its values depend on.
  struct Strip {
    __device__ __forceinline__ explicit Strip(const Feed& feed)
        : decoder(feed.tiles.part(feed.group()) + kPivotBytes<D>, feed.strip(),
                  pivots_in(feed.tiles.part(feed.group()), feed.strip())),
          positions{decoder.positions(0), decoder.positions(1)},
          barrier(feed.tiles.empty()) {}

    __device__ __forceinline__ auto load(int word, int j) const {
      return decoder.load_step(decoder.step_start(word, j, positions[word]));
    }

    Decoder decoder;
    uint2 positions[format::kWords];
    u32 barrier;
  };

  /// Starts to multiply half of a word, and waits for the word before, which frees its registers and its box.
  static __device__ __forceinline__ void start(Values<N>& values, const DenseWord& word, u32 box, u32 box_before) {
    multiply_word<D::kType, N>(values, word, box, 0, 2);
    await_wgmmas<1>();
    Feed::release_box(box_before);
  }

  /// Starts the other half amid the calls of `decode(j)` for each step. A `wgmma` holds the warp until the tensor
  /// cores take it, so four in a row would leave less time to decode.
  template <typename Decode>
  static __device__ __forceinline__ void finish(Values<N>& values, const DenseWord& word, u32 box,
                                                const Decode& decode) {
    decode(0), decode(1);
    multiply_word<D::kType, N>(values, word, box, 2, 4);
    decode(2), decode(3);
  }

  /// The vote tells ptxas that the whole warp branches alike.
  static __device__ bool is_delayed(bool is_ready, bool needs_patch) {
    return __builtin_expect(!__all_sync(kAllLanes, is_ready) | needs_patch, 0);
  }

  Feed& feed_;
};

template <typename D, int N>
__device__ __forceinline__ void consume(const Arguments& args, Feed feed, u32 scratch, Items items) {
  Consumer<D, N> consumer(args, feed, scratch);
  const int band_items = args.schedule.items_per_band;
#pragma unroll 1
  for (int item = items.first, band = item / band_items; item < items.last; ++band) {
    BandEpilogue<D, N> epilogue(args, band, feed.warp);
    const int end = min(items.last, (band + 1) * band_items);
    Values<N> values = {};
    const ItemBoxes boxes = consumer.accumulate(end - item, values);
    epilogue.deliver(values, item == band * band_items, {boxes.data[0], boxes.data[1]});
    for (const u32 barrier : boxes.barriers) Feed::release_box(barrier);
    item = end;
  }
}

}  // namespace halfweight::gpu::wide
