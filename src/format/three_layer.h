// The tiles of the three-layer format (Lu et al., arXiv 2607.08786). docs/kernels.md has an example.
//
// A group is four consecutive weights of a row. It has two slots, whose positions the metadata names: that is the 2:4
// operand of a sparse tensor core. The group's two other positions are the slots of a second such operand, for its
// surplus, the non-zeros past the second. So a strip is two 16 x 64 matrices of slots, each laid out like a word.
//
//   StripHeader[4]; MoveStart[4]; u32 [strip][lane][word] metadata; u32 [strip][step][pair][lane] slots;
//   for each strip, from a multiple of 8: MoveRun[], then Outlier[]
//
// 1. Only the first operand is stored.
// 2. Its slots that would be zero store surplus values. A *move* takes one from that slot, its *holder*, to its slot in
//    the second operand, its *home*. Both rise along a strip's moves, and are coded as distances (the paper's PDD).
// 3. Surplus values that find no holder are outliers, listed by word, whose `lane` and `place` name their home.
//
// A 2:4 tile is the same with no moves and no outliers.
#pragma once

#include <bit>
#include <cstdint>

#include "format/tile.h"

namespace halfweight::format {

inline constexpr int kGroupSize = 4;
/// A lane's slots in one operand. Place p is element p % kElements of step p / kElements.
inline constexpr int kPlaces = kStepsPerWord * kElements;
inline constexpr int kSlots = kLanes * kPlaces;
inline constexpr int kOperandBytes = kSlots * 2;

/// The row of a slot within its strip, and its group's first column within the tile. The group's first slot has an
/// even place, and its second the next.
HALFWEIGHT_SHARED constexpr int slot_row(int lane, int place) { return element_row(lane, place % kElements); }
HALFWEIGHT_SHARED constexpr int group_column(int lane, int place) {
  return ((place / kElements * kStepSize) + element_column(lane, place % kElements)) / 2 * kGroupSize;
}
/// The word of the tile's columns that a slot's group lies in.
HALFWEIGHT_SHARED constexpr int slot_word(int place) { return place / (kPlaces / kWords); }

/// Where a slot lies within an operand. Each lane's slots fill one bank of shared memory.
HALFWEIGHT_SHARED constexpr int slot_offset(int lane, int place) {
  return (place / 2 * 128) + (lane * 4) + (place % 2 * 2);
}

/// Moves number the slots down each bank, so that the runs of different lanes seldom meet in one.
HALFWEIGHT_SHARED constexpr int slot_lane(int number) { return number / kPlaces; }
HALFWEIGHT_SHARED constexpr int slot_place(int number) { return (number % 16 * 2) + (number / 16 % 2); }
HALFWEIGHT_SHARED constexpr int slot_number(int lane, int place) {
  return (lane * kPlaces) + (place / 2) + (place % 2 * 16);
}

/// A group's metadata is a nibble: the position of its first slot, and above it the higher one of its second.
/// The tensor core wants it in this lane's entry for the word `column / 64`, at this bit.
HALFWEIGHT_SHARED constexpr int metadata_lane(int row, int column) { return (row % 8 * 4) + (column / 16 % 4); }
HALFWEIGHT_SHARED constexpr int metadata_bit(int row, int column) { return (row / 8 * 16) + (column % 16); }
/// The same for the two bits of a slot.
HALFWEIGHT_SHARED constexpr int slot_metadata_lane(int lane, int place) {
  return metadata_lane(slot_row(lane, place), group_column(lane, place));
}
HALFWEIGHT_SHARED constexpr int slot_metadata_bit(int lane, int place) {
  return metadata_bit(slot_row(lane, place), group_column(lane, place)) + (place % 2 * 2);
}

/// The index of the lowest set bit.
HALFWEIGHT_SHARED inline int lowest_bit(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __ffs(static_cast<int>(bits)) - 1;
#else
  return std::countr_zero(bits);
#endif
}

/// The metadata of a group whose slots are the two lowest positions in `mask`.
HALFWEIGHT_SHARED inline unsigned metadata_of_lowest(unsigned mask) {
  return lowest_bit(mask) | (lowest_bit(mask & (mask - 1)) << 2U);
}

/// The second operand's metadata, for eight groups. Positions (0, 1) and (2, 3) differ in the bits 0xA. Every other
/// pair has one position in each half of the group, and differs from its complement in the bits 0x5.
HALFWEIGHT_SHARED constexpr std::uint32_t complement(std::uint32_t metadata) {
  const std::uint32_t straddles = ((metadata >> 1U) ^ (metadata >> 3U)) & 0x11111111U;
  return metadata ^ (0xAAAAAAAAU - (5 * straddles));
}

/// The slot numbers from which a strip's first move counts.
struct MoveStart {
  std::int16_t holder;
  std::int16_t home;
};

inline constexpr int kRunMoves = 8;
inline constexpr int kLongestDistance = 15;

/// What one lane decodes: nibble i of each field is move i's distance from the move before. A move with a distance of
/// 0 in either field is a dummy, which only bridges a long gap in the other, or pads the last run.
struct MoveRun {
  std::uint32_t holders;
  std::uint32_t homes;
};

inline constexpr int kMoveStartsAt = kBodyAt;
inline constexpr int kMetadataAt = kMoveStartsAt + (kStrips * sizeof(MoveStart));
inline constexpr int kSlotsAt = kMetadataAt + (kStrips * kLanes * kWords * 4);
/// Where the first strip's runs start. A strip's lie from its header's `origin` up to its first outlier.
inline constexpr int kRunsAt = kSlotsAt + (kStrips * kOperandBytes);

HALFWEIGHT_SHARED constexpr int metadata_at(int strip, int word, int lane) {
  return kMetadataAt + (((((strip * kLanes) + lane) * kWords) + word) * 4);
}
HALFWEIGHT_SHARED constexpr int operand_at(int strip) { return kSlotsAt + (strip * kOperandBytes); }

}  // namespace halfweight::format
