// The one GEMM that linear layers and attention are made of: some rows of fp32 inputs times a block of a panel.
//
// An instruction set's layer, `Isa`, supplies:
//   Floats, Bits             vectors of kLanes 32-bit lanes, with the compiler's operators;
//   kTileRows                how many rows of sums fit in registers, kPanelRows sums each;
//   broadcast(x), fma(a, b, c);
//   widen<dtype>(values)     kLanes 16-bit values as fp32;
//   expand<dtype>(mask, vector, values, at)
//                            one vector of a bitmap's column as fp32, with zeros where the mask has none. Call it for
//                            each vector in turn. The column starts at values[at], and the last call moves `at` past
//                            it. Whatever the mask, it may read kPanelRows values on either side of values[at];
//   widen_levels(levels), expand_levels(mask, vector, levels, at)
//                            `widen` and `expand` for 8-bit levels. The second returns them multiplied by
//                            kExpandedLevel, a power of two, and may read as many bytes as `expand`;
//   widen_fp8(levels)        kLanes e4m3 values as fp32, multiplied by kWidenedFp8;
//   widen_fp4(codes)         the e2m1 value in the lowest four bits of each lane, as fp32;
//   Plane, load_plane(bytes) a byte for each row of a `dense12` column;
//   decode_highs(codes, base), join_planes(lows, highs, vector)
//                            the column's high bytes, and one of its vectors as fp32;
//   restore_zeros(lows, highs, base)
//                            the high bytes, with 0 for each that is `base` and has the low byte 0.
//
// A source decodes a block, which is up to kDepth columns of a panel. For each column in order, the GEMM calls
// `begin(column)`, and then `load(vector)` for each of the column's vectors in order.
#pragma once

#include "backend/cpu/kernels/kernels.h"

namespace halfweight::cpu {

inline constexpr std::int64_t kCacheLine = 64;

/// Fetches what a stream of weights will need soon; hardware prefetchers alone leave bandwidth unused.
[[gnu::always_inline]] inline void prefetch(const void* stream) {
  constexpr std::int64_t kAheadBytes = 8192;
  __builtin_prefetch(static_cast<const char*>(stream) + kAheadBytes);
}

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

/// A code tells a source how to turn stored values into floats. This one is for 16-bit values.
template <typename Isa, DType kType>
struct ExactCode {
  using Value = Half;

  static typename Isa::Floats widen(const Half* values) { return Isa::template widen<kType>(values); }
  static typename Isa::Floats expand(std::uint32_t mask, int vector, const Half* values, std::int64_t& at) {
    return Isa::template expand<kType>(mask, vector, values, at);
  }
};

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
  /// The inputs, whose rows are `kDepth` apart.
  const float* x = nullptr;
  /// The outputs: `kPanelRows` sums for each row of x.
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

/// The GEMM for `kRows` rows. It is not inlined, so that the caller's variables cannot push its sums out of registers.
/// Each sum takes the same operations whatever `kRows` is, so a result does not depend on its batch.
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

/// Calls the `multiply_rows` that has `gemm.rows` rows, which are at most `kMaxRows`.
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

/// Multiplies a decoded block, and prefetches a part of `upcoming` before each tile of rows.
template <typename Isa>
void multiply_decoded(const float* block, const Gemm& gemm, Upcoming upcoming) {
  // The tiles have nearly equal heights, because a tile of one row has too few sums to hide an FMA's latency.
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

/// With few rows of inputs, the weights are decoded straight into registers, for each of one or two tiles. With more,
/// the block is decoded once into the level 1 cache.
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
