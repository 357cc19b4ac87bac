// The one GEMM that linear layers and attention are made of: some rows of fp32 inputs times a block of a panel.
//
// An instruction set's layer, `Isa`, supplies:
//   Floats, Bits             vectors of kLanes 32-bit lanes, with the compiler's operators;
//   kTileRows                how many rows of sums fit in registers, kPanelRows sums each;
//   broadcast(x), fma(a, b, c);
//   widen<dtype>(values)     kLanes 16-bit values as fp32;
//   expand<dtype>(mask, vector, values, at)
//                            the same for each vector of a bitmap's column in turn: it places values from values[at]
//                            on where the mask's bits are set, and the last leaves `at` past the column. It may read
//                            kPanelRows values on either side of values[at] in any case;
//   widen_levels(levels), expand_levels(mask, vector, levels, at)
//                            the same two for 8-bit levels. The second gives them times kExpandedLevel, a power of
//                            two, and may read as many bytes as `expand`;
//   Plane, load_plane(bytes) a byte for each row of a `dense12` column;
//   decode_highs(codes, base), join_planes(lows, highs, vector)
//                            its plane of high bytes, and each of its vectors as fp32;
//   restore_zeros(lows, highs, base)
//                            the high bytes, with 0 for each that is `base` and has the low byte 0.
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
struct Gemm {
  std::int64_t rows = 0;
  /// The block's columns, at most `kDepth`.
  std::int64_t depth = 0;
  /// Rows are `kDepth` apart.
  const float* x = nullptr;
  /// `kPanelRows` sums a row.
  float* y = nullptr;
  std::int64_t y_stride = 0;

  [[nodiscard]] Gemm part(std::int64_t first, std::int64_t count) const {
    return {
        .rows = count, .depth = depth, .x = x + (first * kDepth), .y = y + (first * y_stride), .y_stride = y_stride};
  }
};

/// Holds whichever are fewer in registers, the inputs or the weights, and streams the others past them.
template <typename Isa, int kRows, typename Source>
[[gnu::always_inline]] inline void multiply_column(Source& source, std::int64_t column, const float* x,
                                                   typename Isa::Floats (&sums)[kRows][kPanelVectors<Isa>]) {
  constexpr int kVectors = kPanelVectors<Isa>;
  source.begin(column);
  if constexpr (kRows < kVectors) {
    typename Isa::Floats inputs[kRows];
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) inputs[r] = Isa::broadcast(x[(r * kDepth) + column]);
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      const auto weights = source.load(v);
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) sums[r][v] = Isa::fma(weights, inputs[r], sums[r][v]);
    }
  } else {
    typename Isa::Floats weights[kVectors];
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) weights[v] = source.load(v);
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
      const auto input = Isa::broadcast(x[(r * kDepth) + column]);
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Isa::fma(weights[v], input, sums[r][v]);
    }
  }
}

/// The GEMM for `kRows` rows, with all sums in registers, which a caller's variables must not compete for. Each sum
/// is the same chain of operations whatever the rows, so a result does not depend on its batch.
template <typename Isa, int kRows, typename Source>
[[gnu::noinline]] void multiply_rows(Source& source, const Gemm& gemm) {
  Source local = source;  // A copy whose address never escapes stays in registers.
  typename Isa::Floats sums[kRows][kPanelVectors<Isa>] = {};
  const float* x = gemm.x;
  const std::int64_t depth = gemm.depth;
  constexpr std::int64_t kUnroll = 4;
  std::int64_t column = 0;
  for (; column + kUnroll <= depth; column += kUnroll) {
#pragma GCC unroll 4
    for (std::int64_t i = 0; i < kUnroll; ++i) multiply_column<Isa, kRows>(local, column + i, x, sums);
  }
#pragma GCC unroll 1
  for (; column < depth; ++column) multiply_column<Isa, kRows>(local, column, x, sums);
  float* y = gemm.y;
  const std::int64_t y_stride = gemm.y_stride;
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

/// The same for any number of rows up to `kMaxRows`.
template <typename Isa, int kMaxRows, typename Source>
void multiply_tile(Source& source, const Gemm& gemm) {
  if constexpr (kMaxRows > 1) {
    if (gemm.rows < kMaxRows) return multiply_tile<Isa, kMaxRows - 1>(source, gemm);
  }
  multiply_rows<Isa, kMaxRows>(source, gemm);
}

template <typename Isa, typename Source>
void decode_block(Source& source, std::int64_t depth, float* block) {
  Source local = source;
  for (std::int64_t column = 0; column < depth; ++column) {
    local.begin(column);
    typename Isa::Floats weights[kPanelVectors<Isa>];
#pragma GCC unroll 8
    for (int v = 0; v < kPanelVectors<Isa>; ++v) weights[v] = local.load(v);
#pragma GCC unroll 8
    for (int v = 0; v < kPanelVectors<Isa>; ++v)
      store<Isa>(block + (column * kPanelRows) + (v * Isa::kLanes), weights[v]);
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
void multiply_decoded(const float* block, const Gemm& gemm, Upcoming upcoming) {
  // Even tiles: a last tile of one row would wait on its own sums.
  const std::int64_t tiles = ceil_div<std::int64_t>(gemm.rows, Isa::kTileRows);
  const std::int64_t longer_tiles = gemm.rows % tiles;
  const std::int64_t short_rows = gemm.rows / tiles;
  const std::int64_t share = round_up(ceil_div(upcoming.bytes, tiles), kCacheLine);
  DecodedSource<Isa> source{.block = block};
  for (std::int64_t i = 0; i < tiles; ++i) {
    for (std::int64_t at = i * share; at < std::min((i + 1) * share, upcoming.bytes); at += kCacheLine) {
      __builtin_prefetch(static_cast<const char*>(upcoming.start) + at, 0, 2);
    }
    const std::int64_t first = (i * short_rows) + std::min(i, longer_tiles);
    multiply_tile<Isa, Isa::kTileRows>(source, gemm.part(first, short_rows + (i < longer_tiles ? 1 : 0)));
  }
}

/// A few rows multiply the weights as they are decoded, in one or two tiles. More rows share one decoding through the
/// level 1 cache.
template <typename Isa, typename Source>
void multiply_block(Source& source, const Gemm& gemm) {
  constexpr int kDirectRows = std::min(Isa::kTileRows, 4);
  if (gemm.rows <= std::int64_t{2} * kDirectRows) {
    const std::int64_t part = gemm.rows <= kDirectRows ? gemm.rows : ceil_div<std::int64_t>(gemm.rows, 2);
    const Source start = source;
    for (std::int64_t row = 0; row < gemm.rows; row += part) {
      source = start;
      multiply_tile<Isa, kDirectRows>(source, gemm.part(row, std::min(part, gemm.rows - row)));
    }
    return;
  }
  alignas(kCacheLine) float block[kDepth * kPanelRows];
  decode_block<Isa>(source, gemm.depth, block);
  multiply_decoded<Isa>(block, gemm, source.upcoming());
}

}  // namespace halfweight::cpu
