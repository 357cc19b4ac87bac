// `dense12`: bfloat16 weights in 12 bits each, without loss. Nearly all the weights of a panel lie within 16 binades,
// so a weight's high byte is a 4-bit code: its sign, above the distance of its other seven bits from the panel's base.
//
//   panel    | PlanesHead | escapes | padding to 16 bytes | columns |
//   column   | 32 low bytes | 32 codes: byte i has code i in its low half, and code i + 16 in its high half |
//
// A column with a weight outside that window has an escape, whose high bytes replace its codes. Unlike the GPU's code,
// this one scales no row and lists no outliers, so a GEMM does exactly the arithmetic of `dense16`.
//
// The code 0 with the low byte 0 stands for a zero, so pruning never makes a panel larger; the window's least value,
// which it would otherwise mean, escapes. Finding zeros slows decoding, so in a panel with hardly any they escape too,
// and a matrix of only such panels is decoded without looking for them.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "backend/cpu/layout.h"
#include "base/portable.h"

namespace halfweight::cpu {

inline constexpr std::int64_t kCodeBytes = kPanelRows / 2;
inline constexpr std::int64_t kPlanesColumnBytes = kPanelRows + kCodeBytes;
/// The bit of a code that holds the sign; those below it hold the distance.
inline constexpr unsigned kCodeSign = 8;

/// Where a row lies in each plane. Interleaving the planes within 16 bytes, and taking the even values and then the odd
/// ones, puts the rows in order.
constexpr std::int64_t plane_position(std::int64_t row) {
  return (row / 4 % 2 * 16) + (row / 16 * 8) + (row % 4 * 2) + (row / 8 % 2);
}

struct PlanesHead {
  std::uint16_t base = 0;
  bool codes_zeros = false;
  std::uint32_t escapes = 0;

  [[nodiscard]] std::int64_t columns_at() const;
  [[nodiscard]] std::int64_t panel_bytes(std::int64_t columns) const {
    return columns_at() + (columns * kPlanesColumnBytes);
  }
};

/// Escapes are in the order of their columns, and are followed by one for the column past the last.
struct Escape {
  std::uint32_t column = 0;
  std::array<std::uint8_t, kPanelRows> highs{};
};

inline std::int64_t PlanesHead::columns_at() const {
  return round_up<std::int64_t>(sizeof(PlanesHead) + ((escapes + 1) * sizeof(Escape)), kCodeBytes);
}

/// Walks the columns of a packed panel.
class PlanesCursor {
 public:
  PlanesCursor() = default;
  explicit PlanesCursor(const PlanesHead* head)
      : base_(static_cast<std::uint8_t>(head->base)),
        first_(reinterpret_cast<const std::uint8_t*>(head) + head->columns_at()),
        next_(first_),
        escape_(reinterpret_cast<const Escape*>(head + 1)),
        escaped_(first_ + (escape_->column * kPlanesColumnBytes)) {}

  [[nodiscard]] std::uint8_t base() const { return base_; }
  [[nodiscard]] const std::uint8_t* lows() const { return next_; }
  [[nodiscard]] const std::uint8_t* codes() const { return next_ + kPanelRows; }
  [[nodiscard]] bool is_escaped() const { return next_ == escaped_; }
  /// Returns the high bytes of an escaped column. Call it exactly once for each such column.
  const std::uint8_t* take_escape() {
    escaped_ = first_ + (escape_[1].column * kPlanesColumnBytes);
    return (escape_++)->highs.data();
  }
  void advance() { next_ += kPlanesColumnBytes; }

 private:
  std::uint8_t base_ = 0;
  const std::uint8_t* first_ = nullptr;
  const std::uint8_t* next_ = nullptr;
  const Escape* escape_ = nullptr;
  const std::uint8_t* escaped_ = nullptr;
};

/// Chooses the base for `kPanelRows` row-major rows, which have this many zeros, and counts the escapes that it leaves.
PlanesHead survey_planes(std::span<const Half> rows, std::int64_t zeros);

/// Packs the surveyed panel, which is now given column by column, into `head.panel_bytes(columns)` bytes.
void pack_planes(std::span<const Half> columns, PlanesHead head, void* panel);

void read_planes_row(const MatrixView& matrix, std::int64_t row, float* out);

}  // namespace halfweight::cpu
