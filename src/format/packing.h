// The host's part in packing a matrix, wherever the encoder runs: the choice of codec and the tile index.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <variant>
#include <vector>

#include "base/storage.h"
#include "format/encoder.h"
#include "format/grouped_tile.h"
#include "halfweight/options.h"

namespace halfweight::format {

/// A family of codecs to choose from, or one codec.
using CodecChoice = std::variant<Storage, Codec>;

/// `density` is the share of non-zeros.
constexpr bool is_unpruned(double density) { return density > 0.9; }

/// The codec of the family that is expected to multiply fastest. An unpruned matrix has no three-layer codec, and takes
/// that of `Format::kAuto`.
Codec choose_codec(std::span<const RowSummary> rows, int columns, DType dtype, Storage storage);

struct Packing {
  Codec codec;
  /// Where each tile starts, and then where the last ends, in units of `kTileAlignment`.
  std::vector<std::uint32_t> starts;
  /// One for each row of the tile grid if the codec has row scales, else none.
  std::vector<float> scales;
  /// For a grouped codec: its tiles' records, and `GroupedSource::references`.
  GroupLayout group_layout;
  std::vector<float> references;
  int largest_tile = 0;
  std::int64_t outliers = 0;
  /// See `StripCounts`.
  std::int64_t moves = 0;
  std::int64_t dummies = 0;

  [[nodiscard]] std::int64_t tile_bytes() const { return std::int64_t{starts.back()} * kTileAlignment; }
  [[nodiscard]] std::int64_t bytes() const { return tile_bytes() + (4 * (std::ssize(starts) + std::ssize(scales))); }
};

/// Applies `count_strip` to the whole matrix. The functions below call it last for the codec that they return.
using StripCounter = std::function<std::vector<StripCounts>(Codec)>;

/// Lays the tiles out in `codec` or its sibling: a 16-bit one if outliers swell a 12-bit tile past `kMaxTileBytes`,
/// and three-layer for 2:4 if a group has a surplus. Three-layer tiles may exceed `kMaxTileBytes`.
Packing plan_packing(Codec codec, std::span<const RowSummary> rows, DType dtype, const StripCounter& count_strips);

/// A packing whose tiles all fit the GPU's kernels: the choice, or else that of `Format::kAuto`.
Packing plan_gpu_packing(CodecChoice choice, std::span<const RowSummary> rows, int columns, DType dtype,
                         const StripCounter& count_strips);

/// How 16-bit weights are rounded, if the choice is of a grouped codec. They are then packed as a quantized matrix.
std::optional<Quantization> rounding_of_choice(CodecChoice choice, int columns);

class ScaleTooLarge : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// The codec for levels of a grouped value code. It is 2:4 if such a codec exists, the choice allows it, and the levels
/// are 2:4, which is asked last.
Codec choose_grouped_codec(ValueCode values, CodecChoice choice, const std::function<bool()>& is_two_four);

/// A packing that keeps a quantized matrix's levels, whose groups are whole rows or multiples of `kGroupMultiple`. It
/// reads only the scales. Throws `ScaleTooLarge` if a scale is so large that sums would overflow.
Packing plan_grouped_packing(Codec codec, const QuantizedView& matrix, DType dtype);

/// A packing that keeps the levels of `ValueCode::kInt8`, with the mask that suits them and `format`.
Packing plan_int8_packing(const QuantizedView& matrix, DType dtype, Format format, const StripCounter& count_strips);

}  // namespace halfweight::format
