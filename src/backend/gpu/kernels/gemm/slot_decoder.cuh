// Turns a strip of a three-layer or 2:4 tile in shared memory (format/three_layer.h) into the operands of sparse tensor
// cores. One warp runs it.
//
// Only the surplus is decoded: it moves into a second operand, in scratch memory of the warp's own that is all zeros
// between tiles. Everything else goes to the tensor cores as it was stored.
#pragma once

#include <bit>

#include "backend/gpu/kernels/common/primitives.cuh"
#include "base/half.h"
#include "format/grouped_tile.h"
#include "format/three_layer.h"

namespace halfweight::gpu {

/// A sparse instruction takes twice the columns of a dense one.
inline constexpr int kSparseSteps = format::kStepsPerWord / 2;

/// A word of a strip, as the sum of one or two 2:4 operands.
template <int Operands>
struct SparseWord {
  Fragment slots[Operands][kSparseSteps];
  u32 metadata[Operands];
};

/// Calls `visit(pair, slots, column, positions)` for each of a lane's registers in each operand. It has the two slots
/// of the group that starts at that column of the tile, in row `element_row(lane, 2 * pair % kElements)`.
template <int Operands, typename Visit>
__device__ __forceinline__ void for_each_pair(const SparseWord<Operands>& a, int word, const Visit& visit) {
#pragma unroll
  for (int i = 0; i < 4 * kSparseSteps * Operands; ++i) {
    const int pair = i / Operands;
    const int place = (word * format::kPlaces / format::kWords) + (2 * pair);
    const u32 metadata = from_lane(a.metadata[i % Operands], format::slot_metadata_lane(lane_index(), place));
    visit(pair, a.slots[i % Operands][pair / 4][pair % 4], format::group_column(lane_index(), place),
          (metadata >> format::slot_metadata_bit(lane_index(), place)) & 0xFU);
  }
}

template <format::Mask M, format::ValueCode V>
class SlotDecoder {
 public:
  static_assert(V == format::ValueCode::kBits16, "slots hold only 16-bit values");
  static constexpr bool kHasSurplus = M == format::Mask::kThreeLayer;
  using Word = SparseWord<kHasSurplus ? 2 : 1>;
  /// The scratch memory that each warp needs.
  static constexpr int kScratchBytes = kHasSurplus ? format::kOperandBytes : 0;

  /// Makes scratch memory ready for the first tile, and returns it.
  static __device__ u32 prepare(u32 scratch) {
    for (int word = 0; kHasSurplus && word < format::kWords; ++word) clear(scratch, word);
    return scratch;
  }

  __device__ __forceinline__ SlotDecoder(u32 tile, int strip, u32 scratch, format::GroupLayout /*layout*/)
      : tile_(tile), strip_(strip), scratch_(scratch) {}

  /// Takes each word once, in order. With a surplus it writes to the tile.
  __device__ __forceinline__ void decode(int word, Word& a) const {
    a.metadata[0] = shared_at<u32>(tile_ + format::metadata_at(strip_, word, lane_index()));
    if constexpr (kHasSurplus) {
      if (word == 0) place_surplus();
      a.metadata[1] = format::complement(a.metadata[0]);
      load(scratch_, word, a.slots[1]);
    }
    load(stored(), word, a.slots[0]);
    if constexpr (kHasSurplus) sync_warp(), clear(scratch_, word);
  }

 private:
  static constexpr int kWordBytes = format::kOperandBytes / format::kWords;
  static constexpr int kStepBytes = kWordBytes / kSparseSteps;
  static constexpr u32 kLowNibbles = 0x0F0F0F0F;

  /// Follows a run's distances through the slots. It keeps the slot's number twice, side by side, because
  /// `slot_offset` is a rotation of that number, and so one shift and one mask away.
  class Cursor {
   public:
    __device__ explicit Cursor(u32 distances) : even_(distances & kLowNibbles), odd_((distances >> 4U) & kLowNibbles) {}

    __device__ u32 length() const { return dot_bytes(even_ + odd_, 0x01010101U, 0U); }
    __device__ void start_at(int number) { twice_ = number * kTwice; }

    /// Returns the slot's offset.
    __device__ u32 advance(int move) {
      const u32 distances = move % 2 == 0 ? even_ : odd_;
      const u32 factor = kTwice << (move / 2 % 2 * 16);
      twice_ = dot_halves(factor, distances, move / 4, twice_);
      return (twice_ >> 3U) & (format::kOperandBytes - 2);
    }

   private:
    static constexpr u32 kTwice = format::kSlots + 1;
    u32 even_;
    u32 odd_;
    u32 twice_ = 0;
  };

  __device__ u32 stored() const { return tile_ + format::operand_at(strip_); }

  static __device__ __forceinline__ void load(u32 operand, int word, Fragment (&steps)[kSparseSteps]) {
#pragma unroll
    for (int j = 0; j < kSparseSteps; ++j) {
      load_fragment(steps[j], operand + (word * kWordBytes) + (j * kStepBytes));
    }
  }

  static __device__ __forceinline__ void clear(u32 operand, int word) {
#pragma unroll
    for (int j = 0; j < kSparseSteps; ++j) {
      shared_at<uint4>(operand + (word * kWordBytes) + (j * kStepBytes) + (lane_index() * 16)) = {};
    }
  }

  /// Sets the top bit of each nibble that is not zero.
  static __device__ u32 nonzero_nibbles(u32 value) { return ((value & 0x77777777U) + 0x77777777U) | value; }

  __device__ __forceinline__ void place_surplus() const {
    const auto header = shared_at<uint2>(tile_ + (strip_ * sizeof(format::StripHeader)));
    const u32 outliers = header.x >> 16U;
    sync_warp();
    make_moves(header.x & 0xFFFFU, outliers);
#pragma unroll 1
    for (u32 at = outliers + (lane_index() * sizeof(format::Outlier)); at < header.y >> 16U;
         at += kWarpSize * sizeof(format::Outlier)) {
      const auto outlier = std::bit_cast<format::Outlier>(shared_at<u32>(tile_ + at));
      shared_at<Half>(scratch_ + format::slot_offset(outlier.lane, outlier.place)) = outlier.bits;
    }
    fence_bulk_copies();  // The next tile overwrites the holders.
    sync_warp();
  }

  /// Each lane takes one `MoveRun`. A prefix sum of the runs' two lengths tells it where its own starts.
  __device__ __forceinline__ void make_moves(u32 first, u32 end) const {
    const auto start = shared_at<short2>(tile_ + format::kMoveStartsAt + (strip_ * sizeof(format::MoveStart)));
    u32 covered = 0;
#pragma unroll 1
    for (; first < end; first += kWarpSize * sizeof(format::MoveRun)) {
      const u32 at = first + (lane_index() * sizeof(format::MoveRun));
      const uint2 run = at < end ? shared_at<uint2>(tile_ + at) : uint2{};
      Cursor holder(run.x);
      Cursor home(run.y);
      const u32 lengths = holder.length() + (home.length() << 16U);
      const u32 through = covered + inclusive_scan(lengths);
      holder.start_at(start.x + static_cast<int>((through - lengths) & 0xFFFFU));
      home.start_at(start.y + static_cast<int>((through - lengths) >> 16U));
      covered = from_lane(through, kWarpSize - 1);

      const u32 real = nonzero_nibbles(run.x) & nonzero_nibbles(run.y);
      u32 values[format::kRunMoves];
#pragma unroll
      for (int i = 0; i < format::kRunMoves; ++i)
        values[i] = take_half_if(stored() + holder.advance(i), real & (8U << (4 * i)));
#pragma unroll
      for (int i = 0; i < format::kRunMoves; ++i)
        store_half_if(scratch_ + home.advance(i), values[i], real & (8U << (4 * i)));
    }
  }

  u32 tile_;
  int strip_;
  u32 scratch_;
};

}  // namespace halfweight::gpu
