// The GPU's layout of packed weights, shared by host and device code. docs/kernels.md gives an overview.
//
// A matrix is a row-major grid of tiles of 64 x 128 weights, one for each `wgmma` warpgroup and pipeline stage.
// A tile has four strips of 16 rows, one for each warp; a strip has two words of 64 columns; a word has four steps.
// A step is the 16 x 16 A operand of one tensor-core instruction, of which each of 32 lanes holds eight elements.
//
//   every tile   StripHeader[4]
//   dense16      [strip][step][lane] 8 values
//   dense12      [strip][word] { [step / 2][lane][step % 2] 8 low bytes; [lane][step] 8 nibbles }
//   dense8       [strip][step / 2][lane][step % 2] 8 bytes
//   bitmap       u16 [strip][step] stream positions; u32 [strip][lane][word] masks; low plane; high plane
//   12-bit       then Outlier[], by strip and word
//
// A bitmap tile's non-zeros form one stream, by strip, step and lane. The low plane has their low bytes and the high
// plane their high bytes. In the 12-bit code, the two halves of the tile overlay their high bytes; see `code_shift`.
// An 8-bit codec holds each level (format/int8.h) plus `kLevelBias`, and has no high plane.
#pragma once

#include <cstdint>

#include "format/codec.h"

namespace halfweight::format {

inline constexpr int kLanes = 32;
inline constexpr int kElements = 8;
inline constexpr int kStepSize = 16;
inline constexpr int kStepsPerWord = 4;
inline constexpr int kWords = 2;
inline constexpr int kSteps = kWords * kStepsPerWord;
inline constexpr int kStrips = 4;
inline constexpr int kTileRows = kStrips * kStepSize;
inline constexpr int kTileColumns = kSteps * kStepSize;
/// Tiles start at multiples of this, as bulk copies need; the tile index counts in this unit.
inline constexpr int kTileAlignment = 16;

/// Where a lane's element lies within its step.
HALFWEIGHT_SHARED constexpr int element_row(int lane, int element) { return (lane / 4) + (element / 2 % 2 * 8); }
HALFWEIGHT_SHARED constexpr int element_column(int lane, int element) {
  return (lane % 4 * 2) + (element % 2) + (element / 4 * 8);
}

/// A lane's non-zeros are stored in the order 7 6 5 4 0 1 2 3. The boundary between elements 4 and 0 is the lane's
/// *pivot*. However many are zero, the eight values around the pivot hold them all, so the decoder loads just those.
HALFWEIGHT_SHARED constexpr int streamed_element(int i) { return i < 4 ? 7 - i : i - 4; }
/// The position of a tile's first value. It leaves room for the first lane to load the values before its pivot.
inline constexpr int kStreamStart = 8;
/// A step's stored position lies this far before its first value, since a lane loads from that far before its pivot.
inline constexpr int kWindowLead = 4;

/// A step's mask bits lie one to a nibble, where one multiplication turns them into a byte permutation.
HALFWEIGHT_SHARED constexpr int mask_bit(int step, int element) { return (4 * element) + (step % kStepsPerWord); }

// The 12-bit code holds a bfloat16 in [2^-15, 2): its low byte, and the bits of `kCodeBits` from its high byte. The
// other bits of the high byte are `kCodeBase`. Each row is first multiplied by a power of two that moves it there.
inline constexpr unsigned kCodeBits = 0x87;
inline constexpr unsigned kCodeBase = 0x38;
inline constexpr int kWindowExponent = 2 * kCodeBase;
inline constexpr int kWindowBinades = 16;
/// In a dense tile, the code of -2^-15 stands for a zero, and a weight of that value is an outlier.
inline constexpr unsigned kZeroCode = 0x8000U | (kCodeBase << 8U);

/// The code bits of a high byte leave exactly the bits free that they take when shifted left by four. So the first two
/// strips keep their codes in a plane of bytes, and the other two keep theirs in the same plane, four bits further on.
HALFWEIGHT_SHARED constexpr int code_shift(int strip) { return strip / 2 * 4; }

/// An outlier: a weight that its position cannot hold. Its value is what the position decodes to, xor `bits`.
struct Outlier {
  std::uint16_t bits;
  std::uint8_t lane;
  /// Which of the lane's 32 elements in the word: step % kStepsPerWord * kElements + element.
  std::uint8_t place;
};

/// Where a strip's parts of varying size lie, as byte offsets within the tile.
struct StripHeader {
  /// With a bitmap, where the high byte of position 0 would lie for this strip. With slots, where its moves start.
  std::uint16_t origin;
  /// Word w's outliers lie from entry w to entry w + 1. In a dense12 tile, `kHasZeros` is added to the first entry if
  /// word 0 holds a `kZeroCode`, and to the last if word 1 does. So a word with neither takes the decoder one test.
  std::uint16_t outliers[kWords + 1];
};

inline constexpr unsigned kHasZeros = 1;

inline constexpr int kBodyAt = kStrips * sizeof(StripHeader);
inline constexpr int kMasksAt = kBodyAt + (kStrips * kSteps * 2);
inline constexpr int kLowPlaneAt = kMasksAt + (kStrips * kLanes * kWords * 4);
inline constexpr int kLowOrigin = kLowPlaneAt - kStreamStart;
/// A matrix with a larger tile takes a 16-bit code, whose tiles always fit. This bounds a kernel's shared memory.
inline constexpr int kMaxTileBytes = 18 * 1024;
/// A decoder may load, and ignore, this many bytes past a tile.
inline constexpr int kTileOverread = 16;

HALFWEIGHT_SHARED constexpr int position_at(int strip, int step) { return kBodyAt + (((strip * kSteps) + step) * 2); }
HALFWEIGHT_SHARED constexpr int mask_at(int strip, int word, int lane) {
  return kMasksAt + (((((strip * kLanes) + lane) * kWords) + word) * 4);
}
HALFWEIGHT_SHARED constexpr int dense16_at(int strip, int step, int lane) {
  return kBodyAt + (((((strip * kSteps) + step) * kLanes) + lane) * 16);
}
HALFWEIGHT_SHARED constexpr int dense8_at(int strip, int step, int lane) {
  return kBodyAt + (((((strip * kSteps) + step) / 2 * kLanes) + lane) * 16) + (step % 2 * 8);
}
HALFWEIGHT_SHARED constexpr int dense12_low_at(int strip, int step, int lane) {
  const int word = (strip * kWords) + (step / kStepsPerWord);
  return kBodyAt + (((((word * 3) + (step / 2 % 2)) * kLanes) + lane) * 16) + (step % 2 * 8);
}
/// Element e < 4 has its code bits in byte e of this 32-bit word; element 4 + e has them there after a right rotation
/// by four bits.
HALFWEIGHT_SHARED constexpr int dense12_codes_at(int strip, int step, int lane) {
  const int word = (strip * kWords) + (step / kStepsPerWord);
  return kBodyAt + (((((word * 3) + 2) * kLanes) + lane) * 16) + (step % kStepsPerWord * 4);
}

}  // namespace halfweight::format
