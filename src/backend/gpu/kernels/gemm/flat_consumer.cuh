// The flat kernel's consumer warps, which decode and multiply. The producer watches their waits for the ring: until
// they have released the last stage, it waits for them under a deadline.
#pragma once

#include <variant>

#include "backend/gpu/kernels/gemm/flat_epilogue.cuh"

namespace halfweight::gpu::flat {

/// Takes one consumer warp through its block's items.
template <typename K>
class Consumer {
 public:
  __device__ Consumer(const Ring<K>& ring, int warp, int items)
      : ring_(ring), warp_(warp), left_(items), group_layout_(ring.group_layout()), decoder_(await_tile()) {}

  /// `Sums` may be for fewer tokens than the ring's stages hold.
  template <typename Sums>
  __device__ __forceinline__ void accumulate(int items, Sums& sums) {
    u32 held = 0;
#pragma unroll 1
    for (const int stop = static_cast<int>(opaque(left_ - items)); left_ > stop;) {
      const Ring<K> stage = ring_;
      const Decoder current = decoder_;
      // After the last item, the next decoder is one more for the same tile, and is never used.
      if (--left_ > 0) ring_.advance();
      typename Decoder::Word first;
      typename Decoder::Word second;
      current.decode(0, first);
      if constexpr (K::kOverlaps) {
        sums.await();
        if (held != 0) ring_.release(held);
        sums.add(first, stage.x());
        current.decode(1, second);
        sums.await();
        await_phase_watched(stage.full(1), stage.parity());
        sums.add(second, stage.x() + K::kBoxBytes);
        // Only now have the loads from the tile surely ended: they can wait long behind the tensor cores' own.
        ring_.release(stage.empty(0));
        held = stage.empty(1);
      } else if constexpr (K::kPersistent) {
        if constexpr (K::kLooksAhead) decoder_ = await_tile();
        current.decode(1, second);
        // This frees the tiles before a wait that can be long. The stage's x is in use until the next release.
        ring_.release(stage.empty());
        await_phase_watched<true>(stage.full(1), stage.parity());
        sums.add(first, second, stage.x());
        if (!K::kLooksAhead && left_ > 0) decoder_ = await_tile();
        sums.await();
      } else if constexpr (K::kWaitsOnce) {
        if constexpr (K::kLooksAhead) decoder_ = await_tile();
        current.decode(1, second);
        sums.add(first, stage.x());
        sums.add(second, stage.x() + K::kBoxBytes);
        sums.await();
        ring_.release(stage.empty());
      } else {
        sums.add(first, stage.x());
        sums.await();
        if constexpr (K::kLooksAhead) decoder_ = await_tile();
        current.decode(1, second);
        sums.add(second, stage.x() + K::kBoxBytes);
        sums.await();
        ring_.release(stage.empty());
      }
      if constexpr (!K::kLooksAhead && !K::kPersistent) decoder_ = await_tile();
    }
    if constexpr (K::kOverlaps) sums.await(), ring_.release(held);
    sums.complete();
  }

  /// Where the ring goes on after the last item.
  __device__ Place end() {
    ring_.advance();
    return ring_.place();
  }

 private:
  using Decoder = typename K::Decoder;

  __device__ __forceinline__ Decoder await_tile() const {
    await_phase_watched<K::kPersistent>(ring_.full(), ring_.parity());
    const u32 tile = ring_.tile(warp_ / format::kStrips);
    if constexpr (K::kScansOnTensorCores) {
      return {tile, warp_ % format::kStrips, scan_};
    } else {
      return {tile, warp_ % format::kStrips, ring_.scratch(warp_), group_layout_};
    }
  }

  Ring<K> ring_;
  int warp_;
  int left_;
  /// A copy, so that the compiler works out the records' offsets once, and not for each tile.
  format::GroupLayout group_layout_;
  std::conditional_t<K::kScansOnTensorCores, BitmapScan, std::monostate> scan_;
  Decoder decoder_;
};

/// Multiplies the items from `first` up to `last`. `adjust` may change each band's sums before they are delivered.
template <typename K, typename Adjust>
__device__ __forceinline__ Place consume(const Work& args, const Ring<K>& ring, int first, int last, int warp,
                                         const Adjust& adjust) {
  K::Decoder::prepare(ring.scratch(warp));
  int band = first / args.schedule.items_per_band;
  Consumer<K> consumer(ring, warp, last - first);
  for (int item = first; item < last; ++band) {
    BandEpilogue<K> epilogue(args, band, warp);
    const int band_start = band * args.schedule.items_per_band;
    const int end = min(last, band_start + args.schedule.items_per_band);
    auto sums = K::start_sums(args);
    consumer.accumulate(end - item, sums);
    adjust(sums.values);
    epilogue.deliver(sums.values, item == band_start);
    item = end;
  }
  return consumer.end();
}

}  // namespace halfweight::gpu::flat
