#include "checkpoint/quantized/quantized_tensor.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/portable.h"
#include "base/text.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

// No level is further than 448 from its zero point, so below this a weight is finite in float32.
constexpr float kLargestScale = std::numeric_limits<float>::max() / 512;

void reorder_columns(std::span<const std::int32_t> order, std::span<std::uint8_t> levels) {
  std::vector<std::uint8_t> row(order.size());
  for (; !levels.empty(); levels = levels.subspan(order.size())) {
    std::ranges::copy(levels.first(order.size()), row.begin());
    std::ranges::transform(order, levels.begin(), [from = row.data()](std::int32_t column) { return from[column]; });
  }
}

}  // namespace

QuantizedRows QuantizedTensor::read(std::int64_t first_row, std::int64_t rows) const {
  QuantizedRows out{.levels = std::vector<std::uint8_t>(rows * columns()),
                    .scales = std::vector<float>(rows * groups()),
                    .zero_points = std::vector<std::uint8_t>(quantization().has_zero_points ? rows * groups() : 0)};
  if (rows == 0) return out;
  read_levels(first_row, rows, out.levels);
  read_scales(first_row, rows, out.scales);
  if (!out.zero_points.empty()) read_zero_points(first_row, rows, out.zero_points);
  if (std::ranges::count_if(out.scales, [](float scale) { return std::abs(scale) > kLargestScale; }) > 0) {
    throw Error(text("tensor ", shown(info().name), " has a scale that makes its weights overflow", kDownloadAgain));
  }
  if (!quantization().column_order.empty()) reorder_columns(quantization().column_order, out.levels);
  return out;
}

void QuantizedTensor::dequantize(std::int64_t first_row, ElementType type, std::span<std::byte> out) const {
  const std::int64_t rows = std::ssize(out) / type.bytes / columns();
  const std::vector<float> weights =
      format::dequantize(quantization(), read(first_row, rows), static_cast<int>(columns()));
  const std::span<const std::byte> exact = std::as_bytes(std::span(weights));
  if (type == kStoredFloat32) {
    std::ranges::copy(exact, out.begin());
    return;
  }
  std::vector<Half> rounded(weights.size());
  convert({info().name, kStoredFloat32}, exact, native_dtype(type), rounded);
  std::ranges::copy(std::as_bytes(std::span(rounded)), out.begin());
}

void unpack_levels(const std::byte* packed, LevelType type, std::span<std::uint8_t> out) {
  if (bits_of(type) == 8) {
    std::memcpy(out.data(), packed, out.size());
    return;
  }
  for (std::size_t i = 0; i < out.size() / 2; ++i) {
    const auto pair = std::to_integer<std::uint8_t>(packed[i]);
    out[2 * i] = pair & 0xFU;
    out[(2 * i) + 1] = pair >> 4U;
  }
  if (out.size() % 2 == 1) out.back() = std::to_integer<std::uint8_t>(packed[out.size() / 2]) & 0xFU;
}

std::vector<std::int32_t> take_column_order(Parts& parts, const std::string& name, const std::string& companion,
                                            const Scheme& scheme, std::int64_t columns) {
  if (!parts.contains(name) && (!scheme.needs_group_index || scheme.group_size == 0)) return {};
  const Part part = take_part(parts, name, companion);
  part.require(part.info.type == kStoredInt64 ? kStoredInt64 : kStoredInt32, {columns});
  const std::vector<std::int64_t> group_of = part.integers();
  // compressed-tensors fills the index with -1 until it has reordered the columns.
  if (std::ranges::count(group_of, -1) == columns) return {};

  // A counting sort. It is stable, so matrices whose columns have the same groups get the same order.
  const std::int64_t size = scheme.group_size == 0 ? columns : scheme.group_size;
  std::vector<std::int64_t> filled(ceil_div(columns, size));
  std::vector<std::int32_t> order(columns);
  for (std::int32_t column = 0; const std::int64_t group : group_of) {
    if (group < 0 || group >= std::ssize(filled)) {
      throw Error(text("tensor ", shown(name), " puts column ", column, " in group ", group, ", but there are ",
                       filled.size(), " groups", kDownloadAgain));
    }
    const std::int64_t place = (group * size) + filled[group];
    if (++filled[group] > size || place >= columns) {
      throw Error(text("tensor ", shown(name), " puts too many columns in group ", group, " for a group size of ", size,
                       kCheckConfig));
    }
    order[place] = column++;
  }
  if (std::ranges::is_sorted(order)) return {};
  return order;
}

Extent matrix_extent(const Part& part) {
  const std::vector<std::int64_t>& shape = part.info.shape;
  // The bound leaves room to count the levels of packed words in an int32.
  if (shape.size() != 2 || std::ranges::min(shape) < 1 || std::ranges::max(shape) > INT_MAX / 8) {
    throw Error(text("tensor ", shown(part.info.name), " has shape ", shape_text(shape),
                     ", which no part of a quantized matrix has", kDownloadAgain));
  }
  return {shape[0], shape[1]};
}

bool is_filled_with(const Part& part, std::uint8_t value) {
  std::byte differences{};
  for (const std::byte each : part.elements(0, part.info.elements())) differences |= each ^ std::byte{value};
  return differences == std::byte{};
}

}  // namespace halfweight
