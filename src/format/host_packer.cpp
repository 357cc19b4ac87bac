#include "format/host_packer.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "base/parallel.h"

namespace halfweight::format {
namespace {

void encode_strips(const Source& source, const std::vector<StripCounts>& counts, HostMatrix& matrix) {
  matrix.tiles.resize(matrix.packing.tile_bytes());
  for (const int half : {0, 1}) {
    parallel_for(source.strips() / 2, [&](std::int64_t i) {
      encode_strip(source, half, static_cast<int>(i), counts.data(), matrix.packing.starts.data(), matrix.tiles.data());
    });
  }
}

}  // namespace

std::vector<RowSummary> summarize_rows(std::span<const Half> weights, int columns) {
  std::vector<RowSummary> rows(weights.size() / columns);
  parallel_for(std::ssize(rows), [&](std::int64_t row) {
    std::array<int, kExponents> histogram{};
    int surplus = 0;
    Half largest = 0;
    for (int column = 0; column < columns; column += kGroupSize) {
      const Group group(&weights[row * columns], column, columns);
      surplus += group.surplus();
      for (int i = 0; i < kGroupSize; ++i) {
        histogram[exponent_of(group[i])] += group[i] == 0 ? 0 : 1;
        largest = std::max(largest, magnitude_of(group[i]));
      }
    }
    rows[row] = summarize_row(histogram.data(), surplus, largest);
  });
  return rows;
}

std::vector<StripCounts> count_strips(const Source& source) {
  std::vector<StripCounts> counts(source.strips());
  parallel_for(std::ssize(counts), [&](std::int64_t i) { counts[i] = count_strip(source, static_cast<int>(i)); });
  return counts;
}

HostMatrix pack(std::span<const Half> weights, int columns, Codec codec, DType dtype) {
  if (const std::optional<Quantization> rounding = rounding_of(codec, columns)) {
    return pack(*rounding, quantize(*rounding, weights, columns, dtype), columns, dtype, codec);
  }
  const std::vector<RowSummary> rows = summarize_rows(weights, columns);
  Source source{.weights = weights.data(),
                .summaries = rows.data(),
                .rows = static_cast<int>(rows.size()),
                .columns = columns,
                .dtype = dtype};
  std::vector<StripCounts> counts;
  HostMatrix matrix{.rows = source.rows, .columns = columns, .dtype = dtype};
  matrix.packing = plan_packing(codec, rows, dtype, [&](Codec tried) {
    source.codec = tried;
    return counts = count_strips(source);
  });
  encode_strips(source, counts, matrix);
  return matrix;
}

bool is_two_four(const QuantizedView& matrix) {
  std::atomic<bool> has_surplus = false;
  parallel_for(matrix.rows, [&](std::int64_t row) {
    for (int first = 0; first < matrix.columns && !has_surplus.load(std::memory_order_relaxed); first += kGroupSize) {
      if (matrix.has_surplus(static_cast<int>(row), first)) has_surplus = true;
    }
  });
  return !has_surplus;
}

Packing plan_on_host(const Quantization& quantization, const QuantizedView& matrix, DType dtype, CodecChoice choice) {
  const ValueCode values = value_code_of(quantization);
  if (traits_of(values).is_grouped) {
    return plan_grouped_packing(choose_grouped_codec(values, choice, [&] { return is_two_four(matrix); }), matrix,
                                dtype);
  }
  return plan_int8_packing(matrix, dtype, std::get<Storage>(choice).format(),
                           [&](Codec codec) { return count_strips(source_of(matrix, codec)); });
}

HostMatrix pack(const Quantization& quantization, const QuantizedRows& rows, int columns, DType dtype,
                CodecChoice choice) {
  const QuantizedView view = view_of(quantization, rows, columns);
  HostMatrix matrix{.rows = view.rows,
                    .columns = columns,
                    .dtype = dtype,
                    .packing = plan_on_host(quantization, view, dtype, choice)};
  const Source source = source_of(view, matrix.packing.codec);
  if (!is_grouped(source.codec)) {
    encode_strips(source, count_strips(source), matrix);
    return matrix;
  }
  matrix.tiles.resize(matrix.packing.tile_bytes());
  const GroupedSource grouped{view, matrix.packing.references.data(), dtype, matrix.packing.group_layout};
  parallel_for(source.strips(), [&](std::int64_t i) {
    for (int lane = 0; lane < kLanes; ++lane)
      encode_grouped_lane(grouped, static_cast<int>(i), lane, matrix.tiles.data());
  });
  return matrix;
}

}  // namespace halfweight::format
