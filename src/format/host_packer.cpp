#include "format/host_packer.h"

#include <algorithm>
#include <array>

#include "base/parallel.h"

namespace halfweight::format {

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
  matrix.tiles.resize(matrix.packing.tile_bytes());
  for (const int half : {0, 1}) {
    parallel_for(source.strips() / 2, [&](std::int64_t i) {
      encode_strip(source, half, static_cast<int>(i), counts.data(), matrix.packing.starts.data(), matrix.tiles.data());
    });
  }
  return matrix;
}

}  // namespace halfweight::format
