// Decodes the tiles of format/grouped_tile.h into tensor-core A fragments. Each weight comes out as its exact value
// rounded once to the 16-bit type, as in the libraries that write such checkpoints, but without its row's scale.
//
// The GPU's kernels run this with single instructions for `Machine`, and the tests run it on the host. `Machine` has:
//
//   load<T>(address)         a value of the tile
//   and_or(a, b, c)          (a & b) | c
//   permute(a, b, selector)  the bytes of b:a that the selector's four nibbles name
//   both(pair, half)         one half of a pair of 16-bit values, twice
//   fma(a, b, c)             a * b + c on pairs of 16-bit values, keeping subnormals
#pragma once

#include <cstdint>

#include "format/grouped_tile.h"

// Fragments stay in registers only if everything is inlined and unrolled.
#if defined(__CUDACC__) || defined(__HIP__)
#define HALFWEIGHT_INLINE __device__ __forceinline__
#define HALFWEIGHT_UNROLL _Pragma("unroll")
#else
#define HALFWEIGHT_INLINE
#define HALFWEIGHT_UNROLL
#endif

namespace halfweight::format {

template <LevelType L, DType T, typename Machine, Mask M = Mask::kDense>
class GroupedDecoding {
  static constexpr bool kIsTwoFour = M == Mask::kTwoFour;
  static constexpr int kWordSteps = kIsTwoFour ? kStepsPerWord / 2 : kStepsPerWord;
  static_assert(!kIsTwoFour || bits_of(L) == 4, "a 2:4 tile holds levels of four bits");

 public:
  /// [step][pair]. Even pairs belong to the lane's first row, and odd pairs to its second.
  using Word = std::uint32_t[kWordSteps][4];

  HALFWEIGHT_INLINE GroupedDecoding(std::uint32_t tile, int strip, int lane, GroupLayout layout)
      : levels_(tile + (kIsTwoFour ? slot_levels_at(strip, 0, lane) : levels_at(L, strip, 0, lane))),
        metadata_(tile + slot_metadata_at(strip, 0, lane)),
        scales_(tile + records_at(L, M) + (2 * record_entry(strip, lane))),
        zero_points_(tile + records_at(L, M) + kZeroPointsAt + record_entry(strip, lane)),
        layout_(layout) {}

  /// `word` must be known at compile time. All lanes take the same branch.
  HALFWEIGHT_INLINE void decode(int word, Word& a) const {
    constexpr GroupFields kLeast = L == LevelType::kFp8 ? GroupFields::kNone : GroupFields::kScales;
    constexpr GroupFields kMiddle = kIsFloat ? GroupFields::kScales : GroupFields::kZeroPoints;
    if (layout_.fields == kLeast) {
      decode_with<kLeast>(word, a);
    } else if (kMiddle != kLeast && layout_.fields == kMiddle) {
      decode_with<kMiddle>(word, a);
    } else {
      decode_with<GroupFields::kLowParts>(word, a);
    }
  }

  /// The positions of a 2:4 word's slots, as the tensor cores want them.
  [[nodiscard]] HALFWEIGHT_INLINE std::uint32_t metadata(int word) const {
    return Machine::template load<std::uint32_t>(metadata_ +
                                                 (slot_metadata_at(0, word, 0) - slot_metadata_at(0, 0, 0)));
  }

 private:
  using Pair = std::uint32_t;
  /// The 32-bit words that a lane loads at once.
  static constexpr int kLoadWords = kIsTwoFour ? 2 : 4;
  struct alignas(4 * kLoadWords) Levels {
    std::uint32_t words[kLoadWords];
  };

  static constexpr bool kIsFloat = is_float(L);
  static constexpr bool kIsBFloat16 = T == DType::kBFloat16;
  static constexpr int kPerHalf = levels_per_half(L);
  static constexpr Pair kTwice = 0x00010001;
  static constexpr Pair kSigns = 0x8000 * kTwice;
  static constexpr Pair kOnes = float_format(T).encode(1) * kTwice;
  static constexpr Pair kTopScales = float_format(T).encode(top_scale(L, T)) * kTwice;
  /// The high bytes of decoded integer levels and zero points; see `level_unit`.
  static constexpr Pair kBase = kIsBFloat16 ? 0 : 0x6400 * kTwice;
  static constexpr Pair kNegativeDefaultZeroPoints =
      kSigns | kBase | default_zero_point(L) | (Pair{default_zero_point(L)} << (16 + level_shift(L, 8)));

  /// The `nth` pair of levels in a word, as 16-bit floats.
  HALFWEIGHT_INLINE static Pair extract(std::uint32_t levels, int nth) {
    if constexpr (L == LevelType::kInt4) {
      return Machine::and_or(levels >> (nth / 2 * 8), (0xFU << (nth % 2 * 4)) * kTwice, kBase);
    } else if constexpr (L == LevelType::kInt8) {
      return Machine::permute(levels, kBase, nth == 0 ? 0x5250 : 0x5351);
    } else {
      static_assert(is_float(L));
      // The exponent's bits become the lowest of the wider exponent.
      constexpr int kShift = int{float_format(T).mantissa_bits} - int{float_format(L).mantissa_bits};
      constexpr Pair kMagnitudes = ((float_format(L).sign() - 1) << kShift) * kTwice;
      const int first_bit = nth * bits_of(L);
      const std::uint32_t magnitudes =
          first_bit < kShift ? levels << (kShift - first_bit) : levels >> (first_bit - kShift);
      return Machine::and_or(magnitudes, kMagnitudes, (levels << (16 - bits_of(L) - first_bit)) & kSigns);
    }
  }

  /// A record's entries for the lane's two rows, one in each half.
  struct Record {
    Pair scales = kTopScales;
    Pair negative_zero_points = kNegativeDefaultZeroPoints;
    Pair low_parts = 0;
  };

  /// The record of the `nth` 32 columns of the tile.
  template <GroupFields Fields>
  [[nodiscard]] HALFWEIGHT_INLINE Record load_record(int nth) const {
    const std::uint32_t offset = nth * std::uint32_t{layout_.records} / 4 * record_bytes(L, Fields);
    Record record;
    if constexpr (Fields >= GroupFields::kScales) record.scales = Machine::template load<Pair>(scales_ + offset);
    if constexpr (Fields >= GroupFields::kZeroPoints && !kIsFloat) {
      record.negative_zero_points =
          Machine::permute(Machine::template load<std::uint16_t>(zero_points_ + offset), kSigns | kBase, 0x5150);
    }
    if constexpr (Fields == GroupFields::kLowParts) {
      record.low_parts = Machine::template load<Pair>(scales_ + offset + low_parts_at(L));
    }
    return record;
  }

  template <GroupFields Fields>
  HALFWEIGHT_INLINE static Pair weigh(Pair levels, const Record& record, int row) {
    const Pair scale = Machine::both(record.scales, row);
    if constexpr (kIsBFloat16 && !kIsFloat && Fields == GroupFields::kScales) {
      // The default zero point is a power of two, so its product with a scale is exact, and one FMA does everything.
      return Machine::fma(levels, scale,
                          Machine::both(Machine::fma(record.scales, record.negative_zero_points, 0), row));
    }
    if constexpr (!kIsFloat) levels = Machine::fma(levels, kOnes, Machine::both(record.negative_zero_points, row));
    const bool has_low_part = Fields == GroupFields::kLowParts;
    return Machine::fma(levels, scale,
                        has_low_part ? Machine::fma(levels, Machine::both(record.low_parts, row), 0) : 0);
  }

  template <GroupFields Fields>
  HALFWEIGHT_INLINE void decode_with(int word, Word& a) const {
    constexpr int kLoadSteps = kLoadWords * kPerHalf / 4;
    constexpr int kLoads = kWordSteps / kLoadSteps;
    const Record records[] = {load_record<Fields>(2 * word), load_record<Fields>((2 * word) + 1)};
    HALFWEIGHT_UNROLL
    for (int load = 0; load < kLoads; ++load) {
      const auto levels =
          Machine::template load<Levels>(levels_ + (((word * kLoads) + load) * kLanes * int{sizeof(Levels)}));
      HALFWEIGHT_UNROLL
      for (int i = 0; i < 4 * kLoadSteps; ++i) {
        const int step = (load * kLoadSteps) + (i / 4);
        a[step][i % 4] =
            weigh<Fields>(extract(levels.words[i / kPerHalf], i % kPerHalf), records[2 * step / kWordSteps], i % 2);
      }
    }
  }

  /// The addresses of the lane's first levels and metadata, and of its entries in the first record.
  std::uint32_t levels_;
  std::uint32_t metadata_;
  std::uint32_t scales_;
  std::uint32_t zero_points_;
  GroupLayout layout_;
};

}  // namespace halfweight::format
