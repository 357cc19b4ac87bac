// What the encoders of all codecs share: their source, the size of a tile, and the writing of a strip's outliers.
#pragma once

#include <algorithm>
#include <cstdint>

#include "format/quantized.h"
#include "format/row_scale.h"
#include "format/three_layer.h"
#include "format/tile.h"

namespace halfweight::format {

/// A row-major matrix on its way into a codec. An `index` counts its strips, tile by tile.
struct Source {
  const std::uint16_t* weights = nullptr;
  const RowSummary* summaries = nullptr;
  /// In place of those two, an int8 codec may get unsigned levels, which it stores as they are.
  const std::uint8_t* levels = nullptr;
  int rows = 0;
  int columns = 0;
  DType dtype = DType::kBFloat16;
  Codec codec;

  [[nodiscard]] HALFWEIGHT_SHARED int tiles_per_row() const { return ceil_div(columns, kTileColumns); }
  [[nodiscard]] HALFWEIGHT_SHARED int strips() const { return ceil_div(rows, kTileRows) * tiles_per_row() * kStrips; }
  [[nodiscard]] HALFWEIGHT_SHARED int first_row(int index) const {
    return (index / kStrips / tiles_per_row() * kTileRows) + (index % kStrips * kStepSize);
  }
  [[nodiscard]] HALFWEIGHT_SHARED int first_column(int index) const {
    return index / kStrips % tiles_per_row() * kTileColumns;
  }
};

inline Source source_of(const QuantizedView& matrix, Codec codec) {
  return {.levels = matrix.levels, .rows = matrix.rows, .columns = matrix.columns, .codec = codec};
}

struct StripCounts {
  /// The stream positions that the strip takes in a bitmap.
  std::uint16_t positions = 0;
  std::uint16_t outliers = 0;
  /// With slots: the moves that carry a value, and the dummies between them.
  std::uint16_t moves = 0;
  std::uint16_t dummies = 0;

  [[nodiscard]] HALFWEIGHT_SHARED int run_bytes() const {
    return ceil_div(moves + dummies, +kRunMoves) * int{sizeof(MoveRun)};
  }
  [[nodiscard]] HALFWEIGHT_SHARED int outlier_bytes() const { return outliers * int{sizeof(Outlier)}; }
};

/// Byte offsets of the parts of a tile that vary.
struct TileLayout {
  int high_plane = 0;
  /// Where each strip's lists start: its runs of moves, if it has any, and then its outliers.
  int tails[kStrips]{};
  int end = 0;
};

/// The size of a bitmap's high plane, from the stream positions that the two halves of the tile take.
HALFWEIGHT_SHARED inline int high_plane_bytes(ValueCode code, int first_half, int second_half) {
  switch (code) {
    case ValueCode::kBits16:
      return first_half + second_half;
    case ValueCode::kBits12:
      return std::max(first_half, second_half);
    case ValueCode::kInt8:
    case ValueCode::kInt4:
    case ValueCode::kFp8:
    case ValueCode::kGroupedInt8:
    case ValueCode::kFp4:
      break;
  }
  return 0;
}

/// `counts` has the tile's `kStrips` entries.
HALFWEIGHT_SHARED inline TileLayout lay_out_tile(Codec codec, const StripCounts* counts) {
  const int first_half = counts[0].positions + counts[1].positions;
  const int second_half = counts[2].positions + counts[3].positions;
  TileLayout layout;
  switch (codec.mask) {
    case Mask::kDense:
      layout.end = kBodyAt + (kTileRows * kTileColumns * traits_of(codec.values).bits / 8);
      break;
    case Mask::kBitmap:
      layout.high_plane = kLowPlaneAt + first_half + second_half;
      layout.end = layout.high_plane + high_plane_bytes(codec.values, first_half, second_half);
      break;
    case Mask::kTwoFour:
    case Mask::kThreeLayer:
      layout.end = kRunsAt;
  }
  for (int strip = 0; strip < kStrips; ++strip) {
    layout.tails[strip] = has_slots(codec) ? round_up(layout.end, int{sizeof(MoveRun)}) : layout.end;
    layout.end = layout.tails[strip] + counts[strip].run_bytes() + counts[strip].outlier_bytes();
  }
  layout.end = round_up(layout.end, kTileAlignment);
  return layout;
}

namespace encoding {

/// Writes one strip's parts of a tile. The tile must start out zeroed.
class StripOutput {
 public:
  HALFWEIGHT_SHARED StripOutput(Codec codec, int strip, const StripCounts* counts, std::uint8_t* tile)
      : tile_(tile), strip_(strip), outlier_at_(lay_out_tile(codec, counts).tails[strip] + counts[strip].run_bytes()) {
    header().outliers[0] = outlier_at_;
  }

  template <typename T>
  [[nodiscard]] HALFWEIGHT_SHARED T& at(int offset) const {
    return *reinterpret_cast<T*>(tile_ + offset);
  }
  [[nodiscard]] HALFWEIGHT_SHARED StripHeader& header() const {
    return at<StripHeader>(strip_ * int{sizeof(StripHeader)});
  }

  /// For each word in order, call this for each of its outliers, and then `end_word`.
  HALFWEIGHT_SHARED void add_outlier(std::uint16_t bits, int lane, int place) {
    at<Outlier>(outlier_at_) = {
        .bits = bits, .lane = static_cast<std::uint8_t>(lane), .place = static_cast<std::uint8_t>(place)};
    outlier_at_ += sizeof(Outlier);
  }
  HALFWEIGHT_SHARED void end_word(int word) const { header().outliers[word + 1] = outlier_at_; }

 private:
  std::uint8_t* tile_;
  int strip_;
  int outlier_at_;
};

}  // namespace encoding
}  // namespace halfweight::format
