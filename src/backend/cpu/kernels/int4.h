// The GEMM for 4-bit levels (backend/cpu/groups.h), on integer dot products. One such instruction sums four times as
// many terms as one on float32, and the levels need no conversion for it.
//
// Its other operand must be bytes too. So the inputs are written in fixed point and split into three digits
// (`DigitChunk`), and the levels are multiplied with each digit apart. That keeps about float32's precision. The
// integer sums of a span are exact, and spans are added in order, so a result does not depend on its batch.
//
// Beside what tile.h lists, an instruction set's layer supplies:
//   Dots                      a vector of kLanes integer sums;
//   dot(sums, levels, digits) adds to each lane the products of its four levels with its four signed bytes;
//   widen_dots(sums)          the sums as fp32;
//   kSpanColumns              the most columns whose products fit in `Dots`;
//   kDotTokens, kDotVectors   for how many tokens and vectors of rows the sums of all digits fit in registers.
#pragma once

#include "backend/cpu/kernels/groups.h"
#include "backend/cpu/kernels/tile.h"

namespace halfweight::cpu {

/// Splits `count` chunks of inputs that make up one span.
template <typename Isa>
void split_span(const float* x, std::int64_t count, DigitChunk* chunks) {
  constexpr std::int32_t kMagnitude = 0x7FFFFFFF;
  constexpr std::int32_t kExponent = 0x7F800000;
  constexpr std::int32_t kSmallestNormal = 0x00800000;
  // A sum with this has no fraction, and holds any integer up to 2^22 in its low bits.
  constexpr float kRounder = 0x1.8p23F;
  // With 128 added to each digit, the digits are the number's bytes.
  constexpr std::uint32_t kBias = 0x808080 - std::bit_cast<std::uint32_t>(kRounder);

  std::int32_t largest = 0;
  for (std::int64_t c = 0; c < count * kChunkColumns; ++c)
    largest = std::max(largest, std::bit_cast<std::int32_t>(x[c]) & kMagnitude);
  // An infinity or a NaN makes the unit infinite, so no output is finite.
  const float power = std::bit_cast<float>(std::max(largest & kExponent, kSmallestNormal));
  const float unit = largest == 0 ? 1 : power * 0x1p-21F;

  std::int32_t sums[kDigits] = {};
  for (std::int64_t i = 0; i < count; ++i, x += kChunkColumns) {
    std::uint32_t biased[kChunkColumns];
    for (std::int64_t c = 0; c < kChunkColumns; ++c)
      biased[c] = std::bit_cast<std::uint32_t>((x[c] / unit) + kRounder) + kBias;
    for (int d = 0; d < kDigits; ++d) {
      for (std::int64_t c = 0; c < kChunkColumns; ++c) {
        const int digit = static_cast<int>((biased[c] >> (8 * d)) & 0xFFU) - 128;
        chunks[i].digits[d][c] = static_cast<std::int8_t>(digit);
        sums[d] += digit;
      }
    }
  }
  chunks->unit = unit;
  std::copy_n(sums, kDigits, chunks->sums);
}

template <typename Isa>
void split(const MatrixView& matrix, const float* x, std::int64_t columns, DigitChunk* chunks) {
  const std::int64_t span = matrix.groups.columns_within_group(Isa::kSpanColumns) / kChunkColumns;
  const std::int64_t count = ceil_div(columns, kChunkColumns);
  for (std::int64_t i = 0; i < count; i += span)
    split_span<Isa>(x + (i * kChunkColumns), std::min(span, count - i), chunks + i);
}

/// The integer sums of one span, for `kTokens` tokens and `Isa::kDotVectors` vectors of rows. They stay in registers.
template <typename Isa, int kTokens>
class SpanSums {
 public:
  /// Adds the eight columns of a chunk from `column` on, whose words for the first row are at `words`. The chunks of
  /// consecutive tokens are `stride` apart.
  [[gnu::always_inline]] void add_words(const std::uint32_t* words, const DigitChunk* x, std::int64_t stride,
                                        std::int64_t column) {
#pragma GCC unroll 2
    for (std::int64_t half = 0; half < 2; ++half) {
      prefetch(words + (half * kPanelRows / 2));  // A panel's words for these columns take two cache lines.
      Bits levels[Isa::kDotVectors];
#pragma GCC unroll 8
      for (int v = 0; v < Isa::kDotVectors; ++v) {
        std::memcpy(&levels[v], words + (v * Isa::kLanes), sizeof(Bits));
        levels[v] = (levels[v] >> (4 * half)) & 0x0F0F0F0FU;
      }
#pragma GCC unroll 16
      for (int i = 0; i < kTokens * kDigits; ++i) {
        std::uint32_t digits = 0;
        std::memcpy(&digits, &x[i / kDigits * stride].digits[i % kDigits][column + (4 * half)], sizeof digits);
#pragma GCC unroll 8
        for (int v = 0; v < Isa::kDotVectors; ++v) sums_[i][v] = Isa::dot(sums_[i][v], levels[v], Bits{} + digits);
      }
    }
  }

  /// Joins the digits, applies the zero points and scales, and adds the result to y, which has a panel's rows for each
  /// token. `x` is the span's first chunk.
  [[gnu::always_inline]] void add_to(float* y, std::int64_t first_vector, const GroupFloats<Isa>& group,
                                     const DigitChunk* x, std::int64_t stride) const {
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t) {
      const DigitChunk& span = x[t * stride];
#pragma GCC unroll 8
      for (int v = 0; v < Isa::kDotVectors; ++v) {
        Floats total{};
#pragma GCC unroll 4
        for (int d = kDigits - 1; d >= 0; --d) {
          // Every term is an integer below 2^24, so this is exact, and a weight of zero adds nothing.
          const Floats sum = Isa::fma(-group.zero_points(first_vector + v), Isa::broadcast(span.sums[d]),
                                      Isa::widen_dots(sums_[(t * kDigits) + d][v]));
          total = d == kDigits - 1 ? sum : Isa::fma(total, Isa::broadcast(256), sum);
        }
        float* to = y + (t * kPanelRows) + ((first_vector + v) * Isa::kLanes);
        store<Isa>(to, Isa::fma(total * span.unit, group.scales(first_vector + v), load<Isa>(to)));
      }
    }
  }

 private:
  using Bits = typename Isa::Bits;
  using Floats = typename Isa::Floats;

  typename Isa::Dots sums_[kTokens * kDigits][Isa::kDotVectors] = {};
};

/// Adds the products of a span of `count` chunks with `kTokens` tokens to y.
template <typename Isa, int kTokens>
[[gnu::always_inline]] inline void multiply_span(const std::uint32_t* words, const GroupFloats<Isa>& group,
                                                 const DigitChunk* x, std::int64_t stride, std::int64_t count,
                                                 float* y) {
  const std::uint64_t columns = Isa::kSpanColumns == kChunkColumns ? kChunkColumns : count * kChunkColumns;
#pragma GCC unroll 1
  for (std::int64_t vector = 0; vector < kPanelVectors<Isa>; vector += Isa::kDotVectors) {
    SpanSums<Isa, kTokens> sums;
    const std::uint32_t* from = words + (vector * Isa::kLanes);
    // Written in this form, and not unrolled, the loop lets GCC keep all the sums in registers.
    std::uint64_t column = 0;
    do {
      sums.add_words(from, x + (column / kChunkColumns), stride, column % kChunkColumns);
      from += kPanelRows;
    } while ((column += kWordColumns) < columns);
    sums.add_to(y, vector, group, x, stride);
  }
}

/// Adds a whole panel's products with `tokens` tokens, at most `kTokens`, to y.
template <typename Isa, int kTokens>
[[gnu::noinline]] void multiply_int4_tile(const MatrixView& matrix, std::int64_t panel, const DigitChunk* x,
                                          std::int64_t tokens, float* y) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) return multiply_int4_tile<Isa, kTokens - 1>(matrix, panel, x, tokens, y);
  }
  constexpr std::int64_t kChunkWords = kChunkColumns / kWordColumns * kPanelRows;
  const std::int64_t chunks = ceil_div(matrix.columns, kChunkColumns);
  const std::int64_t span = matrix.groups.columns_within_group(Isa::kSpanColumns) / kChunkColumns;
  const std::uint32_t* words = matrix.panel_values<std::uint32_t>(panel);
  GroupFloats<Isa> group(matrix, panel, format::default_zero_point(format::LevelType::kInt4));
  for (std::int64_t first = 0; first < chunks; first += span) {
    group.advance_to(first * kChunkColumns);
    multiply_span<Isa, kTokens>(words + (first * kChunkWords), group, x + first, chunks, std::min(span, chunks - first),
                                y);
  }
}

/// The `PanelsGemm` (linear.h) for 4-bit levels.
template <typename Isa>
void multiply_int4(const LinearTask& task, std::int64_t first_panel, std::int64_t panels, float* sums) {
  const std::int64_t chunks = ceil_div(task.matrix.columns, kChunkColumns);
  for (std::int64_t t = 0; t < task.tokens; t += Isa::kDotTokens) {
    for (std::int64_t p = 0; p < panels; ++p) {
      multiply_int4_tile<Isa, Isa::kDotTokens>(task.matrix, first_panel + p, task.digits + (t * chunks),
                                               task.tokens - t, sums + (((p * task.tokens) + t) * kPanelRows));
    }
  }
}

}  // namespace halfweight::cpu
