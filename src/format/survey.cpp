#include "format/survey.h"

#include <atomic>

#include "base/parallel.h"
#include "format/host_packer.h"

namespace halfweight::format {
namespace {

std::int64_t count_nonzeros(const QuantizedView& matrix) {
  std::atomic<std::int64_t> total = 0;
  parallel_for(matrix.rows, [&](std::int64_t row) {
    const std::span levels(matrix.levels + (row * matrix.columns), matrix.columns);
    std::int64_t nonzeros = 0;
    for (int group = 0, column = 0; group < matrix.groups(); ++group, column += matrix.group_columns) {
      const LevelGrid grid = matrix.grid(static_cast<int>(row), group);
      if (grid.scale == 0) continue;
      nonzeros += std::ranges::count_if(levels.subspan(column, std::min(matrix.group_columns, matrix.columns - column)),
                                        [&](std::uint8_t level) { return !grid.is_zero(level); });
    }
    total += nonzeros;
  });
  return total;
}

}  // namespace

std::int64_t count_nonzeros(std::span<const Half> values) {
  return std::ranges::count_if(values, [](Half value) { return !is_zero(value); });
}

Survey survey(std::span<const Half> weights, int rows, int columns, DType dtype, Storage storage) {
  if (const std::optional<Quantization> rounding = rounding_of(storage.values(), columns)) {
    Survey result = survey(*rounding, quantize(*rounding, weights, columns, dtype), columns, dtype, storage.format());
    result.nonzeros = count_nonzeros(weights);
    return result;
  }
  const std::vector<RowSummary> summaries = summarize_rows(weights, columns);
  const Packing packing = plan_gpu_packing(storage, summaries, columns, dtype, [&](Codec codec) {
    return count_strips({.weights = weights.data(),
                         .summaries = summaries.data(),
                         .rows = rows,
                         .columns = columns,
                         .dtype = dtype,
                         .codec = codec});
  });
  Survey result{.codec = name_of(packing.codec),
                .outliers = packing.outliers,
                .has_slots = has_slots(packing.codec),
                .moves = packing.moves,
                .dummies = packing.dummies,
                .bytes = packing.bytes()};
  for (const RowSummary& row : summaries) result.nonzeros += row.nonzeros;
  return result;
}

Survey survey(const Quantization& quantization, const QuantizedRows& rows, int columns, DType dtype, Format format) {
  const QuantizedView view = view_of(quantization, rows, columns);
  const Packing packing = plan_on_host(quantization, view, dtype, Storage(format));
  return {.codec = name_of(packing.codec),
          .nonzeros = count_nonzeros(view),
          .bytes = packing.bytes() + (std::ssize(quantization.column_order) * std::int64_t{sizeof(std::int32_t)})};
}

}  // namespace halfweight::format
