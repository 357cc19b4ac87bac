#include "backend/cpu/planes.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "format/row_scale.h"

namespace halfweight::cpu {
namespace {

constexpr unsigned kSignBit = 0x80;
constexpr Half kNegativeZero = 0x8000;

/// How far the weight's high byte, without its sign, lies above `base`, modulo 256.
std::uint8_t distance_of(Half weight, std::uint32_t base) { return ((weight >> 8U) % kSignBit) - base; }

/// A weight's distance in its code, or `kCodeSign` or more if it escapes.
std::uint8_t coded_distance(Half weight, PlanesHead head) {
  // Arithmetic in place of branches lets the compiler vectorize the loops over weights.
  const auto is_zero = static_cast<std::uint8_t>(format::is_zero(weight) ? 0xFF : 0);
  const auto is_least = static_cast<std::uint8_t>(weight == static_cast<Half>(head.base << 8U) ? kCodeSign : 0);
  const auto hidden = static_cast<std::uint8_t>(head.codes_zeros ? 0xFF : 0);
  return (distance_of(weight, head.base) | is_least) & ~(is_zero & hidden);
}

/// The base whose window holds the most of a sample's non-zeros.
std::uint16_t choose_base(std::span<const Half> weights) {
  constexpr std::size_t kStride = 7;
  std::array<std::int64_t, kSignBit + 1> below{};
  for (std::size_t i = 0; i < weights.size(); i += kStride)
    below[distance_of(weights[i], 0) + 1] += format::is_zero(weights[i]) ? 0 : 1;
  std::partial_sum(below.begin(), below.end(), below.begin());
  const auto held = [&](std::uint32_t base) { return below[base + kCodeSign] - below[base]; };
  std::uint16_t best = 0;
  for (std::uint16_t base = 1; base + kCodeSign <= kSignBit; ++base) best = held(base) > held(best) ? base : best;
  return best;
}

}  // namespace

PlanesHead survey_planes(std::span<const Half> rows, std::int64_t zeros) {
  // Zeros may escape in one column of this many, which adds under a thousandth to the panel's size.
  constexpr std::int64_t kColumnsPerZero = 1024;
  const std::size_t columns = rows.size() / kPanelRows;
  PlanesHead head{.base = choose_base(rows), .codes_zeros = std::cmp_greater(zeros * kColumnsPerZero, columns)};
  std::vector<std::uint8_t> farthest(columns);
  for (std::size_t first = 0; first < rows.size(); first += columns) {
    const std::span<std::uint8_t> far = farthest;  // A store of a byte could alias the vector's own pointer.
    for (std::size_t c = 0; c < columns; ++c) far[c] = std::max(far[c], coded_distance(rows[first + c], head));
  }
  head.escapes = std::ranges::count_if(farthest, [](std::uint8_t far) { return far >= kCodeSign; });
  return head;
}

void pack_planes(std::span<const Half> columns, PlanesHead head, void* panel) {
  auto* escape = reinterpret_cast<Escape*>(std::construct_at(static_cast<PlanesHead*>(panel), head) + 1);
  std::uint8_t* out = static_cast<std::uint8_t*>(panel) + head.columns_at();
  const auto count = static_cast<std::uint32_t>(columns.size() / kPanelRows);
  for (std::uint32_t c = 0; c < count; ++c, out += kPlanesColumnBytes) {
    std::array<Half, kPanelRows> weights{};
#pragma GCC unroll 32
    for (std::int64_t r = 0; r < kPanelRows; ++r) weights[plane_position(r)] = columns[(c * kPanelRows) + r];
    std::array<std::uint8_t, kPanelRows> highs{};
    std::array<std::uint8_t, kPanelRows> codes{};
    std::uint8_t farthest = 0;
    for (std::int64_t i = 0; i < kPanelRows; ++i) {
      const std::uint8_t distance = coded_distance(weights[i], head);
      farthest = std::max(farthest, distance);
      out[i] = static_cast<std::uint8_t>(weights[i]);
      highs[i] = weights[i] >> 8U;
      codes[i] = (distance % kCodeSign) | (weights[i] > kNegativeZero ? kCodeSign : 0);
    }
    for (std::int64_t i = 0; i < kCodeBytes; ++i) out[kPanelRows + i] = codes[i] | (codes[kCodeBytes + i] << 4U);
    if (farthest >= kCodeSign) *escape++ = {.column = c, .highs = highs};
  }
  *escape = {.column = count};
}

void read_planes_row(const MatrixView& matrix, std::int64_t row, float* out) {
  const std::int64_t at = plane_position(row % kPanelRows);
  PlanesCursor cursor(matrix.panel_values<PlanesHead>(row / kPanelRows));
  for (std::int64_t c = 0; c < matrix.columns; ++c, cursor.advance()) {
    const unsigned code = (cursor.codes()[at % kCodeBytes] >> (at / kCodeBytes * 4)) & 0xFU;
    unsigned high = (code / kCodeSign * kSignBit) + cursor.base() + (code % kCodeSign);
    if (code == 0 && cursor.lows()[at] == 0) high = 0;
    if (cursor.is_escaped()) high = cursor.take_escape()[at];
    out[c] = to_float(static_cast<Half>((high << 8U) | cursor.lows()[at]), DType::kBFloat16);
  }
}

}  // namespace halfweight::cpu
