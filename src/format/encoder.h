// The tile encoder, shared by host and device code. One call handles one strip: count every strip, lay the tiles out,
// then encode every strip into zeroed memory. Calls may run at once, except for strips in different halves of a tile.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "format/strip.h"
#include "format/three_layer_encoder.h"

namespace halfweight::format {
namespace encoding {

/// A weight as the codec stores it: `code` in its position, and for an outlier also the bits that correct it. The code
/// of an int8 level is its two's complement.
struct Coded {
  std::uint16_t code = 0;
  std::uint16_t outlier = 0;
};

/// What a position of the 12-bit code holds if it has no weight to hold: 0 in a bitmap. A dense tile's padding need
/// not be zero, since it meets a scale of zero or an input of zero.
HALFWEIGHT_SHARED constexpr std::uint16_t blank_of(Codec codec) {
  return is_12_bit(codec) && !is_bitmap(codec) ? kCodeBase << 8U : 0;
}

HALFWEIGHT_SHARED inline Coded code_12_bits(std::uint16_t value, float scale, std::uint16_t blank) {
  if (scale == 0) return {.code = blank};
  constexpr std::uint32_t kInverse = 0x7F000000;  // Less the bits of a power of two, it gives those of its inverse.
  value = rescale(value, std::bit_cast<float>(kInverse - std::bit_cast<std::uint32_t>(scale)));
  const std::uint16_t zero = blank == 0 ? 0 : kZeroCode;
  if (value == 0) return {.code = zero};
  if (((value >> 8U) & ~kCodeBits) == kCodeBase && value != zero) return {.code = value};
  return {.code = blank, .outlier = static_cast<std::uint16_t>(value ^ blank)};
}

HALFWEIGHT_SHARED inline Coded code_weight(const Source& source, int row, int column) {
  if (row >= source.rows || column >= source.columns) return {.code = blank_of(source.codec)};
  const std::size_t index = (static_cast<std::size_t>(row) * source.columns) + column;
  if (source.levels != nullptr) return {.code = static_cast<std::uint8_t>(source.levels[index] - kLevelBias)};
  std::uint16_t value = source.weights[index];
  if (is_zero(value)) value = 0;
  const auto scale = [&] { return row_scale(source.codec.values, source.summaries[row], source.dtype); };
  switch (source.codec.values) {
    case ValueCode::kBits12:
      return code_12_bits(value, scale(), blank_of(source.codec));
    case ValueCode::kInt8:
      return {.code = static_cast<std::uint8_t>(quantize(value, source.dtype, scale()))};
    case ValueCode::kBits16:
    case ValueCode::kInt4:
    case ValueCode::kFp8:
    case ValueCode::kGroupedInt8:
    case ValueCode::kFp4:
      break;
  }
  return {.code = value};
}

using LaneWeights = std::array<Coded, kElements>;

HALFWEIGHT_SHARED inline LaneWeights code_lane(const Source& source, int index, int step, int lane) {
  const int row = source.first_row(index);
  const int column = source.first_column(index) + (step * kStepSize);
  LaneWeights weights;
  for (int element = 0; element < kElements; ++element) {
    weights[element] = code_weight(source, row + element_row(lane, element), column + element_column(lane, element));
  }
  return weights;
}

class StripWriter {
 public:
  HALFWEIGHT_SHARED StripWriter(Codec codec, int strip, const StripCounts* counts, std::uint8_t* tile)
      : codec_(codec),
        strip_(strip),
        out_(codec, strip, counts, tile),
        high_origin_(lay_out_tile(codec, counts).high_plane - kStreamStart) {
    if (is_12_bit(codec) && code_shift(strip) > 0) high_origin_ -= counts[0].positions + counts[1].positions;
    for (int before = 0; before < strip; ++before) position_ += counts[before].positions;
    if (is_bitmap(codec)) out_.header().origin = high_origin_;
  }

  /// Call it for the steps in order, and within a step for the lanes in order.
  HALFWEIGHT_SHARED void write(int step, int lane, const LaneWeights& weights) {
    if (is_bitmap(codec_)) {
      write_bitmap(step, lane, weights);
    } else {
      write_dense(step, lane, weights);
    }
    for (int element = 0; element < kElements; ++element) {
      if (weights[element].outlier == 0) continue;
      out_.add_outlier(weights[element].outlier, lane, (step % kStepsPerWord * kElements) + element);
    }
    if (lane < kLanes - 1) return;
    const int word = step / kStepsPerWord;
    out_.end_word(word);
    if (((zero_words_ >> word) & 1U) != 0) out_.header().outliers[word * kWords] |= kHasZeros;  // NOLINT(*-widening-*)
  }

 private:
  [[nodiscard]] HALFWEIGHT_SHARED std::uint8_t low_byte(unsigned code) const {
    return static_cast<std::uint8_t>(code + (codec_.values == ValueCode::kInt8 ? kLevelBias : 0));
  }

  HALFWEIGHT_SHARED void write_high_byte(unsigned code) const {
    const unsigned high = is_12_bit(codec_) ? ((code >> 8U) & kCodeBits) << code_shift(strip_) : code >> 8U;
    out_.at<std::uint8_t>(high_origin_ + position_) |= high & 0xFFU;
    if (high > 0xFFU) out_.at<std::uint8_t>(high_origin_ + position_ + 1) |= high >> 8U;
  }

  HALFWEIGHT_SHARED void write_bitmap(int step, int lane, const LaneWeights& weights) {
    if (lane == 0) out_.at<std::uint16_t>(position_at(strip_, step)) = position_ - kWindowLead;
    std::uint32_t mask = 0;
    for (int i = 0; i < kElements; ++i) {
      const unsigned code = weights[streamed_element(i)].code;
      if (code == 0) continue;
      mask |= 1U << mask_bit(step, streamed_element(i));
      out_.at<std::uint8_t>(kLowOrigin + position_) = low_byte(code);
      if (traits_of(codec_.values).bits > 8) write_high_byte(code);
      ++position_;
    }
    out_.at<std::uint32_t>(mask_at(strip_, step / kStepsPerWord, lane)) |= mask;
  }

  HALFWEIGHT_SHARED void write_dense(int step, int lane, const LaneWeights& weights) {
    switch (codec_.values) {
      case ValueCode::kBits12:
        return write_dense12(step, lane, weights);
      case ValueCode::kBits16:
        for (int e = 0; e < kElements; ++e)
          out_.at<std::uint16_t>(dense16_at(strip_, step, lane) + (2 * e)) = weights[e].code;
        return;
      case ValueCode::kInt8:
        for (int e = 0; e < kElements; ++e)
          out_.at<std::uint8_t>(dense8_at(strip_, step, lane) + e) = low_byte(weights[e].code);
        return;
      case ValueCode::kInt4:
      case ValueCode::kFp8:
      case ValueCode::kGroupedInt8:
      case ValueCode::kFp4:
        return;  // format/grouped_tile.h encodes these.
    }
  }

  HALFWEIGHT_SHARED void write_dense12(int step, int lane, const LaneWeights& weights) {
    std::uint64_t low = 0;
    std::uint32_t codes = 0;
    for (int element = 0; element < kElements; ++element) {
      const unsigned code = weights[element].code;
      if (code == kZeroCode) zero_words_ |= 1U << (step / kStepsPerWord);
      low |= std::uint64_t{code & 0xFFU} << (8 * element);
      codes |= std::rotl((code >> 8U) & kCodeBits, (element % 4 * 8) + (element / 4 * 4));
    }
    out_.at<std::uint64_t>(dense12_low_at(strip_, step, lane)) = low;
    out_.at<std::uint32_t>(dense12_codes_at(strip_, step, lane)) = codes;
  }

  Codec codec_;
  int strip_;
  StripOutput out_;
  int high_origin_;
  int position_ = kStreamStart;
  /// A bit for each word that holds a `kZeroCode`.
  unsigned zero_words_ = 0;
};

}  // namespace encoding

HALFWEIGHT_SHARED inline StripCounts count_strip(const Source& source, int index) {
  if (has_slots(source.codec)) return encoding::count_layers(source, index);
  int values = 0;
  int outliers = 0;
  for (int step = 0; step < kSteps; ++step) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (const encoding::Coded weight : encoding::code_lane(source, index, step, lane)) {
        values += weight.code != 0 ? 1 : 0;
        outliers += weight.outlier != 0 ? 1 : 0;
      }
    }
  }
  // A shifted code reaches into the next byte, and planes are read as aligned words.
  return {.positions = static_cast<std::uint16_t>(round_up(values + (index % kStrips / 2), 4)),
          .outliers = static_cast<std::uint16_t>(outliers)};
}

/// Encodes the `nth` of the matrix's strips that lie in this half of their tiles. `counts` has every strip of the
/// matrix and `starts` every tile.
HALFWEIGHT_SHARED inline void encode_strip(const Source& source, int half, int nth, const StripCounts* counts,
                                           const std::uint32_t* starts, std::uint8_t* tiles) {
  const int index = (nth / 2 * kStrips) + (half * 2) + (nth % 2);
  const int strip = index % kStrips;
  std::uint8_t* tile = tiles + (std::size_t{starts[index / kStrips]} * kTileAlignment);
  if (has_slots(source.codec)) return encoding::encode_layers(source, index, counts + (index - strip), tile);
  encoding::StripWriter writer(source.codec, strip, counts + (index - strip), tile);
  for (int step = 0; step < kSteps; ++step) {
    for (int lane = 0; lane < kLanes; ++lane) writer.write(step, lane, encoding::code_lane(source, index, step, lane));
  }
}

}  // namespace halfweight::format
