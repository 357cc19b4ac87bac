// Turns a strip of a bitmap or dense tile in shared memory (format/tile.h) into tensor-core A fragments. One warp runs
// it.
//
// At 7 bits a weight, memory delivers a step about every 68 issue slots, so every instruction here counts.
#pragma once

#include "backend/gpu/kernels/common/primitives.cuh"
#include "format/grouped_tile.h"
#include "format/int8.h"
#include "format/tile.h"

namespace halfweight::gpu {

using DenseWord = Fragment[format::kStepsPerWord];

/// For each step of a bitmap's word, the stream position from which a lane loads. Only the low 16 bits count.
struct StepStarts {
  u32 of[format::kStepsPerWord];
};

template <format::Mask M, format::ValueCode V, DType T>
class WordDecoder {
  static constexpr bool kBitmap = M == format::Mask::kBitmap;
  static_assert(kBitmap || M == format::Mask::kDense, "this mask has no decoder");

 public:
  using Word = DenseWord;
  static constexpr int kScratchBytes = 0;
  static __device__ u32 prepare(u32 scratch) { return scratch; }

  /// Finds where the lane's values lie. That takes few instructions, but each waits for the last, so a caller does well
  /// to construct the next tile's decoder beside the work on this one.
  __device__ __forceinline__ WordDecoder(u32 tile, int strip, u32 /*scratch*/, format::GroupLayout /*layout*/)
      : WordDecoder(tile, strip, uint2{}) {
    if constexpr (kBitmap) {
      const uint2 before = shared_at<uint2>(tile + format::mask_at(strip, 0, lane_) - sizeof(uint2));
      pivots_ = inclusive_scan(uint2{pivot_distances(masks_.x, lane_ == 0 ? 0 : before.x),
                                     pivot_distances(masks_.y, lane_ == 0 ? 0 : before.y)});
    }
  }

  /// Skips that work, with the `pivots` that the same lane of another warp has found for the strip.
  __device__ __forceinline__ WordDecoder(u32 tile, int strip, uint2 pivots)
      : tile_(tile), strip_(strip), lane_(lane_index()), pivots_(pivots) {
    if constexpr (V == format::ValueCode::kBits12 || (kBitmap && V == format::ValueCode::kBits16)) {
      header_ = shared_at<uint2>(tile + (strip * sizeof(format::StripHeader)));
    }
    if constexpr (kBitmap) masks_ = shared_at<uint2>(tile + format::mask_at(strip, 0, lane_));
  }

  __device__ u32 mask(int word) const { return word == 0 ? masks_.x : masks_.y; }
  /// Where the values of a bitmap word's steps start.
  __device__ uint2 positions(int word) const {
    return shared_at<uint2>(tile_ + format::position_at(strip_, word * kSteps));
  }

  /// `word` must be known at compile time. Values come out without their row's scale.
  __device__ __forceinline__ void decode(int word, Word& a) const {
    decode(word, a, kBitmap ? positions(word) : uint2{});
  }

  /// The same, for a caller that has loaded the word's `positions` earlier.
  __device__ __forceinline__ void decode(int word, Word& a, uint2 positions) const {
    StepStarts starts;
#pragma unroll
    for (int j = 0; j < kSteps; ++j) starts.of[j] = step_start(word, j, positions);
    decode(word, a, starts);
  }

  /// The same, for a caller that has found the word's `starts` by itself, and gave the constructor no pivots.
  __device__ __forceinline__ void decode(int word, Word& a, const StepStarts& starts) const {
    if constexpr (kBitmap) {
#pragma unroll
      for (int j = 0; j < kSteps; ++j) decode_step(word, j, load_step(starts.of[j]), a[j]);
    } else if constexpr (V == format::ValueCode::kBits12) {
      decode_dense12(word, a);
    } else if constexpr (V == format::ValueCode::kInt8) {
      decode_dense8(word, a);
    } else {
      static_assert(V == format::ValueCode::kBits16, "the dense decoder lacks this value code");
#pragma unroll
      for (int j = 0; j < kSteps; ++j) {
        const uint4 values = shared_at<uint4>(tile_ + format::dense16_at(strip_, (word * kSteps) + j, lane_));
        a[j][0] = values.x, a[j][1] = values.y, a[j][2] = values.z, a[j][3] = values.w;
      }
    }
    patch(word, a);
  }

  // A caller that has other work to put between them can take a bitmap's word through three stages: `load_step` and
  // `decode_step` for each step j, and then `patch`.

  /// The words of each plane that hold a lane's values. The low half of `start` is the position of the first.
  struct Window {
    u32 start;
    uint3 low;
    uint3 high;
  };

  __device__ __forceinline__ u32 step_start(int word, int j, uint2 positions) const {
    const u32 pair = j < 2 ? positions.x : positions.y;
    return dot_bytes(word == 0 ? pivots_.x : pivots_.y, 1U << (8 * j),
                     j % 2 == 0 ? pair : dot_halves(pair, 0x100, 0, 0));
  }

  __device__ __forceinline__ Window load_step(u32 start) const {
    const auto load = [&](u32 origin) {
      const u32 at = origin + (start & 0xFFFCU);
      return uint3{shared_at<u32>(at), shared_at<u32>(at + 4), shared_at<u32>(at + 8)};
    };
    return {start, load(tile_ + format::kLowOrigin),
            V == format::ValueCode::kInt8 ? uint3{} : load(tile_ + (header_.x & 0xFFFFU))};
  }

  __device__ __forceinline__ void decode_step(int word, int j, const Window& window, Fragment& a) const {
    // A product with 0x1110 counts the set bits below each nibble. That is the byte that a non-zero takes, counted
    // forwards from 0 or backwards from 3; a zero's nibble gets 4 more, which selects from the zero operand.
    // Both factors are multiples of 4, so only the bits of step 3 need a shift. Only 16 bits of a selector count,
    // so one dot product with the mask's two high bytes both extracts and multiplies them.
    const int shift = j < 3 ? j : 2;
    const u32 bits = (mask(word) >> (j - shift)) & (kEachNibble << shift);
    const u32 forward = (bits * ((0x1110 - 4) >> shift)) + in_register(0x4444);
    const u32 factor = (0x10000 - ((0x1110 + 4) >> shift));
    const u32 backward = dot_halves(factor + (factor << 24U), bits, 1, in_register(0x7777));
    const auto cut_bytes = [&](u32 low, u32 high) { return byte_window(low, high, window.start); };
    const auto cut_codes = [&](u32 low, u32 high) {
      return high_bytes(__funnelshift_r(low, high, (window.start * 8) + format::code_shift(strip_)));
    };
    const uint2 low = around_pivot(window.low, cut_bytes);
    if constexpr (V == format::ValueCode::kInt8) {
      constexpr u32 kZeros = format::kLevelBias * kEachByte;
      widen_levels(permute(low.y, kZeros, forward), a);
      widen_levels(permute(low.x, kZeros, backward), a + 2);
    } else {
      static_assert(V == format::ValueCode::kBits12 || V == format::ValueCode::kBits16,
                    "the bitmap's decoder lacks this value code");
      const uint2 high =
          V == format::ValueCode::kBits12 ? around_pivot(window.high, cut_codes) : around_pivot(window.high, cut_bytes);
      interleave(permute(low.y, 0, forward), permute(high.y, 0, forward), a);
      interleave(permute(low.x, 0, backward), permute(high.x, 0, backward), a + 2);
    }
  }

  /// Whether `patch` has anything to do for a bitmap's word. It is the same for the whole warp.
  __device__ bool needs_patch(int word) const {
    const u32 middle = header_.y & 0xFFFFU;
    return V == format::ValueCode::kBits12 && middle != (word == 0 ? header_.x : header_.y) >> 16U;
  }

  __device__ __forceinline__ void patch(int word, Word& a) const {
    if constexpr (V == format::ValueCode::kBits12) apply_outliers(word, a);
  }

  /// The distances from the previous lane's pivot to this one's, a byte for each of a word's steps. Between the two lie
  /// that lane's elements 0 to 3 and this one's 7 to 4.
  static __device__ u32 pivot_distances(u32 mask, u32 mask_before) {
    const u32 between = permute(mask_before, mask, 0x7610);
    u32 counts = __popc(between & kEachNibble);
#pragma unroll
    for (int j = 1; j < kSteps; ++j) counts = multiply_add(__popc(between & (kEachNibble << j)), 1U << (8 * j), counts);
    return counts;
  }

 private:
  static constexpr int kSteps = format::kStepsPerWord;
  static constexpr u32 kEachByte = 0x01010101;
  static constexpr u32 kEachNibble = 0x11111111;

  /// Four values from their low bytes and their high bytes.
  static __device__ void interleave(u32 low, u32 high, u32* pairs) {
    pairs[0] = permute(low, high, 0x5140);
    pairs[1] = permute(low, high, 0x7362);
  }

  /// Four levels times `kLevelUnit`, from their biased bytes. Under a high byte of 0, a byte b is b times the smallest
  /// subnormal, and under 0x4C it is the float16 16 + b / 64. One exact FMA does the rest, off the busy integer pipe.
  static __device__ void widen_levels(u32 bytes, u32* pairs) {
    static_assert(format::kLevelUnit == 0x1p-6F && format::kLevelBias == 128);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 pair = permute(bytes, T == DType::kBFloat16 ? 0 : 0x4C, i == 0 ? 0x4140 : 0x4342);
      if constexpr (T == DType::kBFloat16) {
        pairs[i] = fma_pair<T>(pair, 0x7F007F00, 0xC000C000);  // Times 2^127, less 2.
      } else {
        pairs[i] = fma_pair<T>(pair, 0x3C003C00, 0xCC80CC80);  // Times 1, less 18.
      }
    }
  }

  /// A selector that the compiler cannot take for a constant, which it would load again for every tile.
  __device__ u32 in_register(u32 selector) const { return selector + (lane_ << 16U); }

  static __device__ u32 high_bytes(u32 codes) {
    return and_or(codes, format::kCodeBits * kEachByte, format::kCodeBase * kEachByte);
  }

  /// The four bytes of a plane before a lane's pivot, and the four after it. `cut(a, b)` takes four out of two words.
  template <typename Cut>
  static __device__ uint2 around_pivot(uint3 words, const Cut& cut) {
    return {cut(words.x, words.y), cut(words.y, words.z)};
  }

  __device__ __forceinline__ void decode_dense8(int word, Word& a) const {
#pragma unroll
    for (int j = 0; j < kSteps; j += 2) {
      const uint4 bytes = shared_at<uint4>(tile_ + format::dense8_at(strip_, (word * kSteps) + j, lane_));
      widen_levels(bytes.x, a[j]), widen_levels(bytes.y, a[j] + 2);
      widen_levels(bytes.z, a[j + 1]), widen_levels(bytes.w, a[j + 1] + 2);
    }
  }

  __device__ __forceinline__ void decode_dense12(int word, Word& a) const {
    const uint4 first = shared_at<uint4>(tile_ + format::dense12_low_at(strip_, word * kSteps, lane_));
    const uint4 second = shared_at<uint4>(tile_ + format::dense12_low_at(strip_, (word * kSteps) + 2, lane_));
    const uint4 nibbles = shared_at<uint4>(tile_ + format::dense12_codes_at(strip_, word * kSteps, lane_));
    const u32 low[] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
    const u32 codes[] = {nibbles.x, nibbles.y, nibbles.z, nibbles.w};
#pragma unroll
    for (int j = 0; j < kSteps; ++j) {
      interleave(low[2 * j], high_bytes(codes[j]), a[j]);
      interleave(low[(2 * j) + 1], high_bytes(__funnelshift_r(codes[j], codes[j], 4)), a[j] + 2);
    }
  }

  /// Patches the fragments in their registers, so that an outlier costs the same at every batch size. Most words have
  /// none, and the branch is the same for the whole warp.
  __device__ __forceinline__ void apply_outliers(int word, Word& a) const {
    const u32 middle = header_.y & 0xFFFFU;
    u32 end = word == 0 ? middle : header_.y >> 16U;
    u32 at = word == 0 ? header_.x >> 16U : middle;
    if constexpr (!kBitmap) {
      if (at == end) return;
      if (u32& flagged = word == 0 ? at : end; (flagged & format::kHasZeros) != 0) {
        flagged -= format::kHasZeros;
#pragma unroll
        for (int i = 0; i < kSteps * 4; ++i)
          a[i / 4][i % 4] = clear_equal_halves(a[i / 4][i % 4], format::kZeroCode * 0x10001);
      }
    }
#pragma unroll 1
    for (; at != end; at += sizeof(format::Outlier)) {
      const u32 outlier = shared_at<u32>(tile_ + at);
      const u32 place = outlier >> 24U;
      const u32 bits = ((outlier >> 16U) & 0xFFU) == lane_ ? (outlier & 0xFFFFU) << (place % 2 * 16) : 0;
      const u32 target = 1U << (place / 2);
#pragma unroll
      for (int i = 0; i < kSteps * 4; ++i) xor_if(a[i / 4][i % 4], bits, target & (1U << i));
    }
  }

  u32 tile_;
  int strip_;
  int lane_;
  uint2 header_{};
  uint2 masks_{};
  uint2 pivots_{};
};

}  // namespace halfweight::gpu
