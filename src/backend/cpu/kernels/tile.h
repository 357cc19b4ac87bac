// The one product that linear layers and attention are made of: some rows of fp32 inputs times a block of a panel.
//
// An instruction set's layer, `Isa`, supplies:
//   Floats, Bits             vectors of kLanes 32-bit lanes, with the compiler's operators;
//   kTileRows                how many rows of sums fit in registers, kPanelRows sums each;
//   broadcast(x), fma(a, b, c);
//   widen<dtype>(values)     kLanes 16-bit values as fp32;
//   expand<dtype>(bits, values)   the same for a bitmap: it places values where `bits` are set, and steps past them.
//                            It may read kLanes values whatever `bits` are.
//
// A source yields a panel's block: `begin(column)`, then `load(vector)` for each vector of that column, all in order.
#pragma once

#include "backend/cpu/kernels/kernels.h"

namespace halfweight::cpu {

inline constexpr std::int64_t kCacheLine = 64;

template <typename Isa>
inline constexpr int kPanelVectors = kPanelRows / Isa::kLanes;

template <typename Isa>
typename Isa::Floats load(const float* from) {
  typename Isa::Floats vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename Isa>
void store(float* to, typename Isa::Floats vector) {
  std::memcpy(to, &vector, sizeof vector);
}

/// A block that has been decoded to fp32.
template <typename Isa>
struct DecodedSource {
  const float* block = nullptr;
  const float* values = nullptr;

  void begin(std::int64_t column) { values = block + (column * kPanelRows); }
  typename Isa::Floats load(std::int64_t vector) { return cpu::load<Isa>(values + (vector * Isa::kLanes)); }
};

/// The operands of y += x * block.
struct Product {
  std::int64_t rows = 0;
  /// The block's columns, at most `kDepth`.
  std::int64_t depth = 0;
  /// Rows are `kDepth` apart.
  const float* x = nullptr;
  /// `kPanelRows` sums a row.
  float* y = nullptr;
  std::int64_t y_stride = 0;
};

/// The product for up to `kRows` rows, with all sums in registers. Each sum is the same chain of operations whatever
/// the rows, so a result does not depend on its batch.
template <typename Isa, int kRows, typename Source>
void multiply_tile(Source& source, const Product& product) {
  if constexpr (kRows > 1) {
    if (product.rows < kRows) return multiply_tile<Isa, kRows - 1>(source, product);
  }
  Source local = source;  // A copy whose address never escapes stays in registers.
  typename Isa::Floats sums[kRows][kPanelVectors<Isa>];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kPanelVectors<Isa>; ++i)
    sums[i / kPanelVectors<Isa>][i % kPanelVectors<Isa>] = Isa::broadcast(0);
  const float* x = product.x;
  const std::int64_t depth = product.depth;
#pragma GCC unroll 2
  for (std::int64_t column = 0; column < depth; ++column) {
    local.begin(column);
    typename Isa::Floats weights[kPanelVectors<Isa>];
#pragma GCC unroll 8
    for (int v = 0; v < kPanelVectors<Isa>; ++v) weights[v] = local.load(v);
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
      const auto input = Isa::broadcast(x[(r * kDepth) + column]);
#pragma GCC unroll 8
      for (int v = 0; v < kPanelVectors<Isa>; ++v) sums[r][v] = Isa::fma(weights[v], input, sums[r][v]);
    }
  }
  float* y = product.y;
  const std::int64_t y_stride = product.y_stride;
#pragma GCC unroll 16
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kPanelVectors<Isa>; ++v) {
      float* to = y + (r * y_stride) + (v * Isa::kLanes);
      store<Isa>(to, load<Isa>(to) + sums[r][v]);
    }
  }
  source = local;
}

template <typename Isa, typename Source>
void decode_block(Source& source, std::int64_t depth, float* block) {
  Source local = source;
  for (std::int64_t column = 0; column < depth; ++column) {
    local.begin(column);
#pragma GCC unroll 8
    for (int v = 0; v < kPanelVectors<Isa>; ++v)
      store<Isa>(block + (column * kPanelRows) + (v * Isa::kLanes), local.load(v));
  }
  source = local;
}

/// Memory that will be read next.
struct Upcoming {
  const void* start = nullptr;
  std::int64_t bytes = 0;
};

/// Multiplies a decoded block, and spreads the fetching of `upcoming` over the arithmetic.
template <typename Isa>
void multiply_decoded(const float* block, const Product& product, Upcoming upcoming) {
  // Even tiles: a last tile of one row would wait on its own sums.
  const std::int64_t tiles = ceil_div<std::int64_t>(product.rows, Isa::kTileRows);
  const std::int64_t longer_tiles = product.rows % tiles;
  const std::int64_t short_rows = product.rows / tiles;
  const std::int64_t share = round_up(ceil_div(upcoming.bytes, tiles), kCacheLine);
  DecodedSource<Isa> source{.block = block};
  Product tile = product;
  for (std::int64_t i = 0; i < tiles; ++i) {
    for (std::int64_t at = i * share; at < std::min((i + 1) * share, upcoming.bytes); at += kCacheLine) {
      __builtin_prefetch(static_cast<const char*>(upcoming.start) + at, 0, 2);
    }
    tile.rows = short_rows + (i < longer_tiles ? 1 : 0);
    multiply_tile<Isa, Isa::kTileRows>(source, tile);
    tile.x += tile.rows * kDepth;
    tile.y += tile.rows * tile.y_stride;
  }
}

/// A few rows multiply the weights as they are decoded. More rows share one decoding through the level 1 cache.
template <typename Isa, typename Source>
void multiply_block(Source& source, const Product& product) {
  constexpr int kDirectRows = std::min(Isa::kTileRows, 4);
  if (product.rows <= kDirectRows) return multiply_tile<Isa, kDirectRows>(source, product);
  alignas(kCacheLine) float block[kDepth * kPanelRows];
  decode_block<Isa>(source, product.depth, block);
  multiply_decoded<Isa>(block, product, source.upcoming());
}

}  // namespace halfweight::cpu
