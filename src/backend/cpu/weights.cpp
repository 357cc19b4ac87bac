#include "backend/cpu/weights.h"

#include <algorithm>

namespace halfweight::cpu {
namespace {

bool is_tied_head(const Plan& plan, const Operation& operation) {
  const Operation& first = plan.operations.front();
  return std::holds_alternative<Head>(operation) && std::holds_alternative<Embed>(first) &&
         std::ranges::equal(matrix_of(first).parts, matrix_of(operation).parts, {}, &LinearPart::weight,
                            &LinearPart::weight);
}

std::int64_t positions(const Linear& linear) { return std::int64_t{linear.rows()} * linear.columns; }

void load_vectors(const Operation& operation, const TensorSource& tensors, OperationWeights& weights) {
  weights.bias = matrix_of(operation).read_bias(tensors);
  std::visit(
      [&](const auto& kind) {
        if constexpr (requires { kind.norm; }) weights.norm = Normalizer(kind.norm, tensors);
      },
      operation);
  if (const auto* attend = std::get_if<Attend>(&operation)) {
    weights.query_norm = Normalizer(attend->query_norm, tensors);
    weights.key_norm = Normalizer(attend->key_norm, tensors);
  }
}

std::int64_t vector_bytes(const OperationWeights& weights) {
  return (std::ssize(weights.bias) * std::int64_t{sizeof(float)}) + weights.norm.bytes() + weights.query_norm.bytes() +
         weights.key_norm.bytes();
}

}  // namespace

Weights load_weights(const Plan& plan, const TensorSource& tensors, Storage storage, const Progress& progress) {
  // Tables are looked up in their exact values, as on the GPU.
  const Storage tables = storage.format();
  const auto storage_for = [&](const Operation& operation) {
    return std::holds_alternative<Embed>(operation) ? tables : storage;
  };
  const auto shares_table = [&](const Operation& operation) {
    return storage == tables && is_tied_head(plan, operation);
  };
  std::int64_t total = 0;
  std::int64_t expected_bytes = 0;
  for (const Operation& operation : plan.operations) {
    if (shares_table(operation)) continue;
    const Linear& linear = matrix_of(operation);
    total += positions(linear);
    expected_bytes += packed_bytes(linear.rows(), linear.columns, estimate_nonzeros(linear, tensors, plan.dtype),
                                   plan.dtype, storage_for(operation));
  }
  require_weight_memory(expected_bytes);

  Weights weights;
  std::int64_t done = 0;
  for (const Operation& operation : plan.operations) {
    OperationWeights loaded;
    load_vectors(operation, tensors, loaded);
    weights.bytes += vector_bytes(loaded);
    if (shares_table(operation)) {
      loaded.matrix = weights.operations.front().matrix;
    } else {
      loaded.matrix = std::make_shared<Matrix>(matrix_of(operation), tensors, plan.dtype, storage_for(operation));
      weights.bytes += loaded.matrix->bytes();
      done += positions(matrix_of(operation));
      if (progress) progress("Loading weights", done, total);
    }
    if (const auto* embed = std::get_if<Embed>(&operation); embed != nullptr && !embed->positions.parts.empty()) {
      loaded.positions = std::make_unique<Matrix>(embed->positions, tensors, plan.dtype, tables);
      weights.bytes += loaded.positions->bytes();
    }
    const bool read_whole = !std::holds_alternative<Embed>(operation);
    weights.operation_bytes.push_back(read_whole ? loaded.matrix->bytes() + vector_bytes(loaded) : 0);
    weights.step_bytes += weights.operation_bytes.back();
    weights.operations.push_back(std::move(loaded));
  }
  return weights;
}

}  // namespace halfweight::cpu
