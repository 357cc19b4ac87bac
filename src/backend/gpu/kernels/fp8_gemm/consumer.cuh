// The FP8 kernel's consumer warps, which multiply. The producer watches their waits for the ring.
#pragma once

#include "backend/gpu/kernels/common/ptx/fp8_wgmma.cuh"
#include "backend/gpu/kernels/fp8_gemm/epilogue.cuh"
#include "backend/gpu/kernels/fp8_gemm/tiles.cuh"
#include "backend/gpu/kernels/fp8_gemm/totals.cuh"

namespace halfweight::gpu::fp8 {

/// A *span* is the items that the tensor cores add up by themselves. Their truncations shrink its sum by about 0.2% for
/// each item if all its terms have one sign, and by far less otherwise. Spans of 16 would be 1% faster, and of 4, 4%
/// slower.
inline constexpr int kSpanItems = 8;

template <int Tokens, typename Tiles>
class Consumer {
 public:
  static constexpr bool kIsPlain = std::is_same_v<Tiles, PlainTiles>;
  using Memory = Shared<Tokens, Tiles::kHasGroupScales>;

  __device__ Consumer(const Arguments& args, Memory& shared, int warp)
      : args_(args), shared_(shared), ring_(shared), group_(warp / format::kStrips), strip_(warp % format::kStrips) {}

  __device__ __forceinline__ void run() {
    ResultWriter<Memory> writer(args_, shared_, group_, strip_);
    for (Assignment assignment = next_assignment(); assignment.items > 0; assignment = next_assignment()) {
      const SegmentEpilogue<Memory, !kIsPlain> epilogue(args_, shared_, assignment, group_, strip_);
      const Tiles tiles(args_.weights, within_matrix(args_.weights, tile_row_of(assignment.band, group_)), strip_);
      Sums sums = {};
      Totals totals;
      if constexpr (Tiles::kHasGroupScales) {
#pragma unroll 1
        for (int left = assignment.items; left > 0; --left) add_group(tiles, sums, totals);
      } else if constexpr (kIsPlain) {
        multiply_span(tiles, assignment.items, sums);  // The accumulators of 16-bit operands are float32.
        totals.add(sums);
      } else {
        // Until the first span ends, the last segment's results can stay in the totals' registers.
        multiply_span(tiles, min(assignment.items, kSpanItems), sums);
        writer.flush();
        totals.add(sums);
#pragma unroll 1
        for (int left = assignment.items - kSpanItems; left > 0; left -= kSpanItems) {
          multiply_span(tiles, min(left, kSpanItems), sums);
          totals.add(sums);
        }
      }
      epilogue.deliver(totals, writer);
      if (Tiles::kHasGroupScales || kIsPlain) writer.flush();
    }
    writer.flush();
    await_box_reads();
  }

 private:
  using Sums = float[Tokens / 2];
  using Totals = std::conditional_t<Tiles::kHasGroupScales, ScaledTotals<Tokens>, RoundedTotals<Tokens>>;

  __device__ __forceinline__ Assignment next_assignment() const {
    await_stage();
    const auto [items, band, first_token, partial] = ring_.assignment();
    return {uniform(items), uniform(band), uniform(first_token), uniform(partial)};
  }

  __device__ __forceinline__ void multiply_span(const Tiles& tiles, int items, Sums& sums) {
    u32 held = 0;
#pragma unroll 1
    do {
      await_stage();
#pragma unroll
      for (int word = 0; word < format::kWords; ++word) {
        LevelWord a;
        tiles.load(ring_.tile(group_), word, a);
        begin_wgmmas();
        multiply(sums, a, word, word > 0 ? 1 : held);
        commit_wgmmas();
        await_wgmmas<1>();
        if (word == 0 && held != 0) release(held);
      }
      held = ring_.empty();
      ring_.advance();
    } while (--items > 0);
    await_wgmmas<0>();
    pin(sums);
    release(held);
  }

  /// While one warpgroup applies its scales, the tensor cores work for the other.
  __device__ __forceinline__ void add_group(const Tiles& tiles, Sums& sums, Totals& totals) {
    await_stage();
    LevelWord a[format::kWords];
#pragma unroll
    for (int word = 0; word < format::kWords; ++word) tiles.load(ring_.tile(group_), word, a[word]);
    begin_wgmmas();
#pragma unroll
    for (int word = 0; word < format::kWords; ++word) multiply(sums, a[word], word, word);
    commit_wgmmas();
    float scales[2];
    tiles.load_scales(ring_.tile(group_), scales);
    pin(scales);
    await_wgmmas<0>();
    pin(sums);
    release(ring_.empty());
    ring_.advance();
    totals.add(sums, {scales[0], scales[1]});
  }

  __device__ __forceinline__ void multiply(Sums& sums, const LevelWord& a, int word, u32 accumulates) const {
#pragma unroll
    for (int i = 0; i < kWordFragments; ++i) {
      const u64 b = swizzled_operand(ring_.x(), ((word * kWordFragments) + i) * kFragmentColumns);
      chunk_wgmma<Tokens, kIsPlain>(sums, a[i], b, i == 0 ? accumulates : 1);
    }
  }

  __device__ void await_stage() const { await_phase_watched(ring_.full(), ring_.parity()); }

  /// Both blocks' producers write to the stage, so both are told.
  static __device__ void release(u32 empty) {
    if (lane_index() < kClusterBlocks) arrive_in(lane_index(), empty);
  }

  const Arguments& args_;
  Memory& shared_;
  Ring<Memory> ring_;
  int group_;
  int strip_;
};

}  // namespace halfweight::gpu::fp8
