#include "format/survey.h"

#include "format/host_packer.h"

namespace halfweight::format {

std::int64_t count_nonzeros(std::span<const Half> values) {
  return std::ranges::count_if(values, [](Half value) { return !is_zero(value); });
}

Survey survey(std::span<const Half> weights, int rows, int columns, DType dtype, Storage storage) {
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
                .residuals = packing.residuals,
                .has_slots = has_slots(packing.codec),
                .moves = packing.moves,
                .dummies = packing.dummies,
                .bytes = packing.bytes()};
  for (const RowSummary& row : summaries) result.nonzeros += row.nonzeros;
  return result;
}

}  // namespace halfweight::format
