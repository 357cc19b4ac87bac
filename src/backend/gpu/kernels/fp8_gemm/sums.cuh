// What a consumer warp of the FP8 kernel multiplies, and how it keeps its sums.
//
// The tensor cores' accumulators are too short for a whole row (see `fp8_wgmma`). So they take only a *span* of items,
// and are then added to totals in other registers. With groups a span is one item, and its scale is applied on the way.
// Sum i of a lane belongs to row lane / 4 + i / 2 % 2 * 8 of the strip, and to token i / 4 * 8 + lane % 4 * 2 + i % 2.
#pragma once

#include "backend/gpu/kernels/common/fp8_levels.cuh"
#include "backend/gpu/kernels/common/ptx/fp8_wgmma.cuh"
#include "backend/gpu/kernels/fp8_gemm/ring.cuh"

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

  __device__ __forceinline__ void accumulate(int items, Totals<Tokens>& totals) {
    const bool has_groups = Tokens <= kMostGroupedTokens && args_.weights.fields != format::GroupFields::kNone;
    float sums[Tokens / 2] = {};
#pragma unroll 1
    while (items > 0) {
      const int span = has_groups ? 1 : min(items, args_.trial[3]);
      float2 scales{1, 1};
      u32 held = 0;
#pragma unroll 1
      for (const int stop = items - span; items > stop; --items, ring_.advance()) {
        await_phase_watched(ring_.full(), ring_.parity());
        multiply(0, sums, held);
        if (held != 0) release(held);
        if (has_groups) scales = group_scales();
        multiply(1, sums, 1);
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
  __device__ __forceinline__ void multiply(int word, float (&sums)[Tokens / 2], u32 accumulates) const {
    constexpr int kLoads = 2;
    constexpr int kLoadColumns = format::kTileColumns / format::kWords / kLoads;
    Fragment a[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int at = format::levels_at(format::LevelType::kFp8, strip_, (word * kLoads) + i, lane_index());
      const auto levels = shared_at<uint4>(ring_.tile(group_) + at);
      // In a tile, the bytes of the lane's two rows alternate.
      a[i][0] = permute(levels.x, levels.y, 0x6420), a[i][1] = permute(levels.x, levels.y, 0x7531);
      a[i][2] = permute(levels.z, levels.w, 0x6420), a[i][3] = permute(levels.z, levels.w, 0x7531);
    }
    begin_wgmmas();
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const u64 b = swizzled_operand(ring_.x(), ((word * kLoads) + i) * kLoadColumns);
      fp8_wgmma<Tokens>(sums, a[i], b, i == 0 ? accumulates : 1);
    }
    commit_wgmmas();
    await_wgmmas<1>();
  }

  /// Both blocks' producers write to the stage, so both are told.
  static __device__ void release(u32 empty) {
    if (lane_index() < kClusterBlocks) arrive_in(lane_index(), empty);
  }

  __device__ __forceinline__ float2 group_scales() const {
    const u32 at = ring_.tile(group_) + format::records_at(format::LevelType::kFp8) +
                   (sizeof(Half) * format::record_entry(strip_, lane_index()));
    const bool is_wide = args_.weights.fields == format::GroupFields::kLowParts;
    const float2 high = widen_pair(shared_at<u32>(at), args_.weights.dtype);
    const float2 low = widen_pair(is_wide ? shared_at<u32>(at + format::low_parts_at(format::LevelType::kFp8)) : 0,
                                  args_.weights.dtype);
    return {(high.x + low.x) * args_.weights.unit, (high.y + low.y) * args_.weights.unit};
  }

  const Arguments& args_;
  Ring<Tokens> ring_;
  int group_;
  int strip_;
};

}  // namespace halfweight::gpu::fp8
