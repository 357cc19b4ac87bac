#include "backend/gpu/exec/weights.h"

#include <algorithm>

#include "backend/gpu/exec/uploader.h"
#include "backend/gpu/kernels/gemm/partial_sums.h"
#include "base/text.h"

namespace halfweight::gpu {
namespace {

std::int64_t values_of(const PlannedMatrix& planned) { return std::int64_t{padded_rows(planned)} * planned.columns; }

LoadedMatrix load_matrix(const PlannedMatrix& planned, Uploader& uploader) {
  if (planned.is_table()) return {.table = uploader.table(planned)};
  const bool gates = planned.role == MatrixRole::kGateUp || planned.role == MatrixRole::kExpertsGateUp;
  const RowOrder order = gates ? RowOrder::kGated : RowOrder::kStacked;
  try {
    return {.packed = uploader.packed(planned, order), .bias = uploader.bias(planned, order)};
  } catch (const format::ScaleTooLarge& error) {
    throw InvalidArgument(text("in ", planned.name, ", ", error.what()));
  }
}

/// The error for a model that does not fit. It estimates the model's size from the matrices packed so far.
OutOfMemory too_large(const Plan& plan, const std::vector<LoadedMatrix>& loaded, std::int64_t free_bytes) {
  std::int64_t packed_values = 0;
  std::int64_t packed_bytes = 0;
  std::int64_t block_values = 0;
  std::int64_t other_values = 0;
  std::int64_t largest = 0;
  for (MatrixId i = 0; i < plan.matrices.size(); ++i) {
    const PlannedMatrix& planned = plan.matrices[i];
    (planned.in_block ? block_values : other_values) += values_of(planned);
    largest = std::max(largest, values_of(planned));
    if (!planned.in_block || i >= loaded.size()) continue;
    packed_values += values_of(planned);
    packed_bytes += loaded[i].bytes();
  }
  const double rate = packed_values > 0 ? static_cast<double>(packed_bytes) / static_cast<double>(packed_values) : 2;
  const auto needed =
      static_cast<std::int64_t>(rate * static_cast<double>(block_values)) + (2 * (other_values + largest));
  return OutOfMemory{text("the model does not fit in the free GPU memory: loading it takes ",
                          packed_values > 0 ? "about " : "up to ", size_text(needed), ", and ", size_text(free_bytes),
                          " is free; free some, or use --device cpu")};
}

}  // namespace

Weights load_weights(const Plan& plan, const TensorSource& tensors, const Progress& progress, Stream stream) {
  std::int64_t total = 0;
  for (const PlannedMatrix& planned : plan.matrices) total += values_of(planned);
  const std::int64_t free_bytes = stream.context->free_bytes();
  Weights weights;
  Uploader uploader(tensors, plan.dtype, stream);
  try {
    for (const Rope& rope : plan.ropes) weights.rope_frequencies.push_back(upload(rope.frequencies, stream));
    for (const Norm& norm : plan.norms)
      weights.norms.push_back({uploader.vector(norm.read_weight(tensors)), uploader.vector(norm.bias)});
    for (const Block& block : plan.blocks) weights.sinks.push_back(uploader.vector(block.attention.sinks));
    for (std::int64_t done = 0; const PlannedMatrix& planned : plan.matrices) {
      weights.matrices.push_back(load_matrix(planned, uploader));
      if (planned.fp8_activations) weights.matrices.back().fp8 = Fp8Matrix::of(weights.matrices.back().packed, stream);
      done += values_of(planned);
      if (progress) progress("Loading weights", done, total);
    }
  } catch (const OutOfMemory&) {
    throw too_large(plan, weights.matrices, free_bytes);
  }
  return weights;
}

}  // namespace halfweight::gpu
