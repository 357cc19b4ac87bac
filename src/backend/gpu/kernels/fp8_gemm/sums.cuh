// What a consumer warp of the FP8 kernel multiplies, and how it keeps its sums.
//
// The tensor cores' accumulators are too short for a whole row (see `fp8_wgmma`). So they take only a *span* of items,
// and are then added to totals in other registers. With groups a span is one item, and its scale is applied on the way.
// Sum i of a lane belongs to row lane / 4 + i / 2 % 2 * 8 of the strip, and to token i / 4 * 8 + lane % 4 * 2 + i % 2.
#pragma once

#include "backend/gpu/kernels/common/ptx/fp8_wgmma.cuh"
#include "backend/gpu/kernels/fp8_gemm/ring.cuh"
#include "backend/gpu/kernels/fp8_gemm/tiles.cuh"

namespace halfweight::gpu::fp8 {

template <int Tokens>
class FloatTotals {
 public:
  /// `scales` are those of the lane's two rows.
  __device__ __forceinline__ void add(const float (&sums)[Tokens / 2], float2 scales) {
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i) values_[i] = fmaf(sums[i], i / 2 % 2 == 0 ? scales.x : scales.y, values_[i]);
  }
  /// Totals 2 i and 2 i + 1.
  __device__ float2 pair(int i) const { return {values_[2 * i], values_[(2 * i) + 1]}; }

 private:
  float values_[Tokens / 2] = {};
};

/// The widest chunks leave registers only for bfloat16 totals. Their roundings have no bias, unlike the tensor cores'
/// truncations, and are each a sixteenth of an operand's.
template <int Tokens>
class BFloat16Totals {
 public:
  __device__ __forceinline__ void add(const float (&sums)[Tokens / 2], float2 /*scales*/) {
    constexpr u32 kOnes = 0x3F803F80;
#pragma unroll
    for (int i = 0; i < Tokens / 4; ++i) {
      pairs_[i] = fma_pair<kType>(pack_halves(sums[2 * i], sums[(2 * i) + 1], kType), kOnes, pairs_[i]);
    }
  }
  __device__ float2 pair(int i) const { return widen_pair<kType>(pairs_[i]); }

 private:
  static constexpr DType kType = DType::kBFloat16;
  u32 pairs_[Tokens / 4] = {};
};

template <int Tokens>
using Totals = std::conditional_t<Tokens <= kMostGroupedTokens, FloatTotals<Tokens>, BFloat16Totals<Tokens>>;

/// Takes one consumer warp round the ring. The producer watches its waits.
template <int Tokens>
class Consumer {
 public:
  __device__ Consumer(const Arguments& args, Shared<Tokens>& shared, int warp)
      : args_(args), ring_(shared), group_(warp / format::kStrips), strip_(warp % format::kStrips) {}

  template <typename Tiles>
  __device__ __forceinline__ void accumulate(const Segment& segment, Totals<Tokens>& totals) {
    const Tiles tiles(args_.weights, within_matrix(args_.weights, tile_row_of(segment.band, group_)), strip_);
    const bool has_groups = Tokens <= kMostGroupedTokens && tiles.has_group_scales();
    int items = segment.items;
    float sums[Tokens / 2] = {};
#pragma unroll 1
    while (items > 0) {
      const int span = has_groups ? 1 : min(items, args_.trial[3]);
      float2 scales{1, 1};
      u32 held = 0;
#pragma unroll 1
      for (const int stop = items - span; items > stop; --items, ring_.advance()) {
        await_phase_watched(ring_.full(), ring_.parity());
        multiply(tiles, 0, sums, held);
        if (held != 0) release(held);
        if (has_groups) scales = tiles.group_scales(ring_.tile(group_));
        multiply(tiles, 1, sums, 1);
        held = ring_.empty();
      }
      await_wgmmas<0>();
      pin(sums);
      release(held);
      totals.add(sums, scales);
    }
  }

 private:
  /// Starts on one word of the tile, and waits for the word before it.
  template <typename Tiles>
  __device__ __forceinline__ void multiply(const Tiles& tiles, int word, float (&sums)[Tokens / 2],
                                           u32 accumulates) const {
    LevelWord a;
    tiles.load(ring_.tile(group_), word, a);
    begin_wgmmas();
#pragma unroll
    for (int i = 0; i < kWordFragments; ++i) {
      const u64 b = swizzled_operand(ring_.x(), ((word * kWordFragments) + i) * kFragmentColumns);
      fp8_wgmma<Tokens>(sums, a[i], b, i == 0 ? accumulates : 1);
    }
    commit_wgmmas();
    await_wgmmas<1>();
  }

  /// Both blocks' producers write to the stage, so both are told.
  static __device__ void release(u32 empty) {
    if (lane_index() < kClusterBlocks) arrive_in(lane_index(), empty);
  }

  const Arguments& args_;
  Ring<Tokens> ring_;
  int group_;
  int strip_;
};

}  // namespace halfweight::gpu::fp8
