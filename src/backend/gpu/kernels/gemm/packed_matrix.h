#pragma once

#include <cstdint>

#include "backend/gpu/runtime/context.h"
#include "base/half.h"
#include "format/packing.h"

namespace halfweight::gpu {

/// The size of a line of the L2 cache.
inline constexpr int kLineBytes = 128;

/// What a kernel needs of a packed matrix; see `format::Packing`.
struct TileView {
  const std::uint8_t* tiles = nullptr;
  const std::uint32_t* starts = nullptr;
  const float* scales = nullptr;
  /// The size of the tile grid.
  int tile_rows = 0;
  int tiles_per_row = 0;
  /// The distance from each start to the next, if all tiles have one size. Otherwise 0.
  std::uint32_t stride = 0;
  format::GroupLayout group_layout;

  [[nodiscard]] HALFWEIGHT_SHARED const std::uint8_t* tile(std::uint32_t start) const {
    return tiles + (std::uint64_t{start} * format::kTileAlignment);
  }
};

/// All that the choice of a GEMM's kernel depends on, besides the GPU and the count of tokens.
struct MatrixShape {
  int rows = 0;
  int columns = 0;
  format::Codec codec;
  DType dtype = DType::kBFloat16;

  auto operator<=>(const MatrixShape&) const = default;
};

struct PackedMatrix {
  int rows = 0;
  int columns = 0;
  DType dtype = DType::kBFloat16;
  format::Codec codec;
  format::GroupLayout group_layout;
  int largest_tile = 0;
  std::int64_t outliers = 0;
  DeviceBuffer<std::uint8_t> tiles;
  DeviceBuffer<std::uint32_t> starts;
  DeviceBuffer<float> scales;
  /// Empty, or for each column of the tiles the column of x that it multiplies.
  DeviceBuffer<std::int32_t> column_order;

  [[nodiscard]] MatrixShape shape() const { return {rows, columns, codec, dtype}; }
  [[nodiscard]] std::int64_t bytes() const {
    return static_cast<std::int64_t>(tiles.bytes() + starts.bytes() + scales.bytes() + column_order.bytes());
  }
  [[nodiscard]] int mean_tile() const { return static_cast<int>(tiles.size() / (starts.size() - 1)); }
  [[nodiscard]] TileView view() const {
    return {
        .tiles = tiles.data(),
        .starts = starts.data(),
        .scales = scales.data(),
        .tile_rows = ceil_div(rows, format::kTileRows),
        .tiles_per_row = ceil_div(columns, format::kTileColumns),
        .stride = mean_tile() == largest_tile ? static_cast<std::uint32_t>(largest_tile / format::kTileAlignment) : 0,
        .group_layout = group_layout};
  }
};

/// Packs a row-major matrix that lies on the GPU, and waits for the result.
PackedMatrix pack(const Half* weights, int rows, int columns, DType dtype, format::CodecChoice choice, Stream stream);
/// The same for a quantized matrix that lies on the host. It keeps its levels.
PackedMatrix pack(const format::Quantization& quantization, const format::QuantizedRows& rows, int columns, DType dtype,
                  Format format, Stream stream);

/// Calls `body.template operator()<C, DType>()` for the type of a matrix whose codec is `C`.
template <format::Codec C, typename Body>
void with_dtype(const PackedMatrix& matrix, const Body& body) {
  if constexpr (supports(C, DType::kFloat16)) {
    if (matrix.dtype == DType::kFloat16) return body.template operator()<C, DType::kFloat16>();
  }
  body.template operator()<C, DType::kBFloat16>();
}

/// Calls `body.template operator()<Codec, DType>()` for the matrix.
template <typename Body>
void with_codec(const PackedMatrix& matrix, const Body& body) {
  format::for_each_codec([&]<format::Codec C>() {
    if (matrix.codec == C) with_dtype<C>(matrix, body);
  });
}

}  // namespace halfweight::gpu
