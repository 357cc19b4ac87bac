// The host's part in packing a matrix, wherever the encoder runs: the choice of codec and the tile index.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "format/encoder.h"
#include "halfweight/options.h"

namespace halfweight::format {

/// The codec that is expected to multiply fastest.
Codec choose_codec(std::span<const RowSummary> rows, int columns, DType dtype, Format format);

struct Packing {
  Codec codec = Codec::kDense16;
  /// Of each tile, and then the end, in units of `kTileAlignment`.
  std::vector<std::uint32_t> starts;
  /// One for each row of the tile grid with a 12-bit codec, else none.
  std::vector<float> scales;
  int largest_tile = 0;
  std::int64_t residuals = 0;

  [[nodiscard]] std::int64_t tile_bytes() const { return std::int64_t{starts.back()} * kTileAlignment; }
  [[nodiscard]] std::int64_t bytes() const { return tile_bytes() + (4 * (std::ssize(starts) + std::ssize(scales))); }
};

/// Lays the tiles out in `codec`, or in its 16-bit sibling if residuals swell a tile past `kMaxTileBytes`.
/// `count_strips` applies `count_strip` to the whole matrix; its last call was for the codec of the result.
Packing plan_packing(Codec codec, std::span<const RowSummary> rows,
                     const std::function<std::vector<StripCounts>(Codec)>& count_strips);

}  // namespace halfweight::format
