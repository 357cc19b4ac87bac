#include "pack/compress.h"

#include <algorithm>
#include <cstring>

#include "base/parallel.h"
#include "base/portable.h"

namespace halfweight {
namespace {

// A view of a matrix that treats each value as an unsigned integer of the same width.
template <typename Bits>
struct Matrix {
  static constexpr Bits kSign = Bits{1} << ((8 * sizeof(Bits)) - 1);

  Matrix(const TensorInfo& info, std::span<const std::byte> dense)
      : data(dense.data()), rows(info.elements() / info.shape.back()), columns(info.shape.back()) {}

  [[nodiscard]] Bits at(std::int64_t row, std::int64_t column) const {
    Bits value = 0;
    std::memcpy(&value, data + (((row * columns) + column) * sizeof(Bits)), sizeof(Bits));
    return value;
  }

  [[nodiscard]] std::vector<ZeroCounts> zeros_by_row() const {
    std::vector<ZeroCounts> counts(rows);
    parallel_for(rows, [&](std::int64_t row) {
      int positive = 0;
      int negative = 0;
      for (std::int64_t column = 0; column < columns; ++column) {
        positive += at(row, column) == 0;
        negative += at(row, column) == kSign;
      }
      counts[row] = {positive, negative};
    });
    return counts;
  }

  // Every value is written, and the next one overwrites it unless it is kept, so that no branch depends on a weight.
  void compress_row(std::int64_t row, Bits significant, std::byte* mask, std::span<std::byte> values) const {
    std::vector<Bits> kept(columns);
    std::size_t count = 0;
    for (std::int64_t first = 0; first < columns; first += 8) {
      unsigned flags = 0;
      for (std::int64_t column = first; column < std::min(first + 8, columns); ++column) {
        const Bits value = at(row, column);
        const unsigned keep = (value & significant) != 0;
        kept[count] = value;
        count += keep;
        flags |= keep << (column - first);
      }
      mask[first / 8] = static_cast<std::byte>(flags);
    }
    std::ranges::copy(std::as_bytes(std::span(kept)).first(values.size()), values.begin());
  }

  [[nodiscard]] CompressedMatrix compress(bool drop_negative_zeros) const {
    std::vector<std::int64_t> starts = {0};
    for (const ZeroCounts& zeros : zeros_by_row()) {
      starts.push_back(starts.back() + columns - zeros.positive - (drop_negative_zeros ? zeros.negative : 0));
    }
    const std::int64_t stride = ceil_div<std::int64_t>(columns, 8);
    CompressedMatrix out{.values = std::vector<std::byte>(starts.back() * sizeof(Bits)),
                         .mask = std::vector<std::byte>(rows * stride),
                         .row_offsets = {starts.begin(), starts.end() - 1}};
    const auto significant = static_cast<Bits>(drop_negative_zeros ? ~kSign : ~Bits{0});
    parallel_for(rows, [&](std::int64_t row) {
      compress_row(
          row, significant, &out.mask[row * stride],
          std::span(out.values).subspan(starts[row] * sizeof(Bits), (starts[row + 1] - starts[row]) * sizeof(Bits)));
    });
    return out;
  }

  const std::byte* data;
  std::int64_t rows;
  std::int64_t columns;
};

}  // namespace

ZeroCounts count_zeros(const TensorInfo& matrix, std::span<const std::byte> dense) {
  ZeroCounts total;
  for (const ZeroCounts& row : matrix.type.bytes == 2 ? Matrix<std::uint16_t>(matrix, dense).zeros_by_row()
                                                      : Matrix<std::uint32_t>(matrix, dense).zeros_by_row()) {
    total.positive += row.positive;
    total.negative += row.negative;
  }
  return total;
}

CompressedMatrix compress(const TensorInfo& matrix, std::span<const std::byte> dense, const PackOptions& options) {
  return matrix.type.bytes == 2 ? Matrix<std::uint16_t>(matrix, dense).compress(options.drop_negative_zeros)
                                : Matrix<std::uint32_t>(matrix, dense).compress(options.drop_negative_zeros);
}

}  // namespace halfweight
