// The tile encoder, shared by host and device code. One call handles one strip: count every strip, lay the tiles out,
// then encode every strip into zeroed memory. Calls may run at once, except for strips in different halves of a tile.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "format/row_scale.h"
#include "format/tile.h"

namespace halfweight::format {

/// A row-major matrix on its way into a codec.
struct Source {
  const std::uint16_t* weights = nullptr;
  const RowSummary* summaries = nullptr;
  int rows = 0;
  int columns = 0;
  Codec codec = Codec::kDense16;

  [[nodiscard]] HALFWEIGHT_SHARED int tiles_per_row() const { return ceil_div(columns, kTileColumns); }
  [[nodiscard]] HALFWEIGHT_SHARED int strips() const { return ceil_div(rows, kTileRows) * tiles_per_row() * kStrips; }
};

struct StripCounts {
  /// The stream positions that the strip takes.
  std::uint16_t positions = 0;
  std::uint16_t residuals = 0;
};

/// Byte offsets of the parts of a tile that vary.
struct TileLayout {
  int high_plane = 0;
  int residuals = 0;
  int end = 0;
};

/// `counts` has the tile's `kStrips` entries.
HALFWEIGHT_SHARED inline TileLayout lay_out_tile(Codec codec, const StripCounts* counts) {
  const int first_half = counts[0].positions + counts[1].positions;
  const int second_half = counts[2].positions + counts[3].positions;
  int residuals = 0;
  for (int strip = 0; strip < kStrips; ++strip) residuals += counts[strip].residuals;
  TileLayout layout;
  if (is_bitmap(codec)) {
    layout.high_plane = kLowPlaneAt + first_half + second_half;
    layout.residuals =
        layout.high_plane + (is_12_bit(codec) ? std::max(first_half, second_half) : first_half + second_half);
  } else {
    layout.residuals = is_12_bit(codec) ? dense12_low_at(kStrips, 0, 0) : dense16_at(kStrips, 0, 0);
  }
  layout.end = round_up(layout.residuals + (residuals * int{sizeof(Residual)}), kTileAlignment);
  return layout;
}

namespace encoding {

/// A weight as the codec stores it: `code` in its place, and `residual` unless that is 0.
struct Coded {
  std::uint16_t code = 0;
  std::uint16_t residual = 0;
};

HALFWEIGHT_SHARED inline Coded code_weight(const Source& source, int row, int column) {
  // dense12 has no code for zero. Its padding meets a scale of zero or an input of zero.
  const auto blank = static_cast<std::uint16_t>(source.codec == Codec::kDense12 ? kCodeBase << 8U : 0);
  if (row >= source.rows || column >= source.columns) return {.code = blank};
  std::uint16_t value = source.weights[(static_cast<std::size_t>(row) * source.columns) + column];
  if (is_zero(value)) value = 0;
  if (!is_12_bit(source.codec)) return {.code = value};
  const float scale = source.summaries[row].scale;
  if (scale == 0) return {.code = blank};
  constexpr std::uint32_t kInverse = 0x7F000000;  // Less the bits of a power of two, it gives those of its inverse.
  value = rescale(value, std::bit_cast<float>(kInverse - std::bit_cast<std::uint32_t>(scale)));
  if (((value >> 8U) & ~kCodeBits) == kCodeBase) return {.code = value};
  return {.code = blank, .residual = static_cast<std::uint16_t>(value ^ blank)};
}

using LaneWeights = std::array<Coded, kElements>;

/// `index` counts the matrix's strips, tile by tile.
HALFWEIGHT_SHARED inline LaneWeights code_lane(const Source& source, int index, int step, int lane) {
  const int tile = index / kStrips;
  const int row = (tile / source.tiles_per_row() * kTileRows) + (index % kStrips * kStepSize);
  const int column = (tile % source.tiles_per_row() * kTileColumns) + (step * kStepSize);
  LaneWeights weights;
  for (int element = 0; element < kElements; ++element) {
    weights[element] = code_weight(source, row + element_row(lane, element), column + element_column(lane, element));
  }
  return weights;
}

class StripWriter {
 public:
  HALFWEIGHT_SHARED StripWriter(Codec codec, int strip, const StripCounts* counts, std::uint8_t* tile)
      : codec_(codec), strip_(strip), tile_(tile) {
    const TileLayout layout = lay_out_tile(codec, counts);
    high_origin_ = layout.high_plane - kStreamStart;
    if (is_12_bit(codec) && code_shift(strip) > 0) high_origin_ -= counts[0].positions + counts[1].positions;
    residual_at_ = layout.residuals;
    for (int before = 0; before < strip; ++before) {
      position_ += counts[before].positions;
      residual_at_ += counts[before].residuals * int{sizeof(Residual)};
    }
    if (is_bitmap(codec)) header().origin = high_origin_;
    header().residuals[0] = residual_at_;
  }

  /// Takes the lanes of each step in order.
  HALFWEIGHT_SHARED void write(int step, int lane, const LaneWeights& weights) {
    if (is_bitmap(codec_)) {
      write_bitmap(step, lane, weights);
    } else if (is_12_bit(codec_)) {
      write_dense12(step, lane, weights);
    } else {
      for (int e = 0; e < kElements; ++e) at<std::uint16_t>(dense16_at(strip_, step, lane) + (2 * e)) = weights[e].code;
    }
    for (int element = 0; element < kElements; ++element) {
      if (weights[element].residual == 0) continue;
      at<Residual>(residual_at_) = {.bits = weights[element].residual,
                                    .lane = static_cast<std::uint8_t>(lane),
                                    .place = static_cast<std::uint8_t>((step % kStepsPerWord * kElements) + element)};
      residual_at_ += sizeof(Residual);
    }
    if (lane == kLanes - 1) header().residuals[(step / kStepsPerWord) + 1] = residual_at_;
  }

 private:
  template <typename T>
  [[nodiscard]] HALFWEIGHT_SHARED T& at(int offset) const {
    return *reinterpret_cast<T*>(tile_ + offset);
  }
  [[nodiscard]] HALFWEIGHT_SHARED StripHeader& header() const {
    return at<StripHeader>(strip_ * int{sizeof(StripHeader)});
  }

  HALFWEIGHT_SHARED void write_bitmap(int step, int lane, const LaneWeights& weights) {
    if (lane == 0) at<std::uint16_t>(position_at(strip_, step)) = position_ - kWindowLead;
    std::uint32_t mask = 0;
    for (int i = 0; i < kElements; ++i) {
      const unsigned code = weights[streamed_element(i)].code;
      if (code == 0) continue;
      mask |= 1U << mask_bit(step, streamed_element(i));
      tile_[kLowOrigin + position_] = code & 0xFFU;
      const unsigned high = is_12_bit(codec_) ? ((code >> 8U) & kCodeBits) << code_shift(strip_) : code >> 8U;
      tile_[high_origin_ + position_] |= high & 0xFFU;
      if (high > 0xFFU) tile_[high_origin_ + position_ + 1] |= high >> 8U;
      ++position_;
    }
    at<std::uint32_t>(mask_at(strip_, step / kStepsPerWord, lane)) |= mask;
  }

  HALFWEIGHT_SHARED void write_dense12(int step, int lane, const LaneWeights& weights) const {
    std::uint64_t low = 0;
    std::uint32_t codes = 0;
    for (int element = 0; element < kElements; ++element) {
      const unsigned code = weights[element].code;
      low |= std::uint64_t{code & 0xFFU} << (8 * element);
      codes |= std::rotl((code >> 8U) & kCodeBits, (element % 4 * 8) + (element / 4 * 4));
    }
    at<std::uint64_t>(dense12_low_at(strip_, step, lane)) = low;
    at<std::uint32_t>(dense12_codes_at(strip_, step, lane)) = codes;
  }

  Codec codec_;
  int strip_;
  std::uint8_t* tile_;
  int high_origin_ = 0;
  int residual_at_ = 0;
  int position_ = kStreamStart;
};

}  // namespace encoding

HALFWEIGHT_SHARED inline StripCounts count_strip(const Source& source, int index) {
  int values = 0;
  int residuals = 0;
  for (int step = 0; step < kSteps; ++step) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (const encoding::Coded weight : encoding::code_lane(source, index, step, lane)) {
        values += weight.code != 0 ? 1 : 0;
        residuals += weight.residual != 0 ? 1 : 0;
      }
    }
  }
  // A shifted code reaches into the next byte, and planes are read as aligned words.
  return {.positions = static_cast<std::uint16_t>(round_up(values + (index % kStrips / 2), 4)),
          .residuals = static_cast<std::uint16_t>(residuals)};
}

/// Encodes the `nth` of the matrix's strips that lie in this half of their tiles. `counts` has every strip of the
/// matrix and `starts` every tile.
HALFWEIGHT_SHARED inline void encode_strip(const Source& source, int half, int nth, const StripCounts* counts,
                                           const std::uint32_t* starts, std::uint8_t* tiles) {
  const int index = (nth / 2 * kStrips) + (half * 2) + (nth % 2);
  const int strip = index % kStrips;
  encoding::StripWriter writer(source.codec, strip, counts + (index - strip),
                               tiles + (std::size_t{starts[index / kStrips]} * kTileAlignment));
  for (int step = 0; step < kSteps; ++step) {
    for (int lane = 0; lane < kLanes; ++lane) writer.write(step, lane, encoding::code_lane(source, index, step, lane));
  }
}

}  // namespace halfweight::format
