#include "prune/embedder.h"

#include <algorithm>

#include "base/parallel.h"
#include "checkpoint/tensor.h"

namespace halfweight {
namespace {

std::vector<Half> read_rows(const Model& model, const Linear& linear, std::int64_t first, std::int64_t count) {
  std::vector<Half> values(count * linear.columns);
  const LinearPart& part = linear.parts.front();
  model.tensors->read_rows(part.weight, part.first_row + first, model.plan.dtype, values);
  return values;
}

std::vector<float> widen(std::span<const Half> values, DType dtype) {
  std::vector<float> wide(values.size());
  convert({.type = element_type(dtype)}, std::as_bytes(values), wide);
  return wide;
}

void add_multiple(float factor, const float* values, std::span<float> sums) {
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += factor * values[i];
}

}  // namespace

Embedder::Embedder(const Model& model, std::span<const Token> tokens, int positions)
    : dtype_(model.plan.dtype), embeddings_(model.plan.vocab_size) {
  const auto& first = std::get<Embed>(model.plan.operations.front());
  std::vector<bool> used(embeddings_.size());
  for (const Token token : tokens) used[token] = true;
  parallel_for(std::ssize(embeddings_), [&](std::int64_t token) {
    if (used[token]) embeddings_[token] = read_rows(model, first.table, token, 1);
  });
  if (!first.positions.parts.empty()) positions_ = widen(read_rows(model, first.positions, 0, positions), dtype_);
  if (!first.to_branch) return;

  const Linear& projection = matrix_of(model.plan.operations[1]);
  const std::vector<float> rows = widen(read_rows(model, projection, 0, projection.rows()), dtype_);
  for (int column = 0; column < projection.columns; ++column) {
    for (std::size_t i = column; i < rows.size(); i += projection.columns) projection_.push_back(rows[i]);
  }
}

void Embedder::embed(Token token, int position, std::span<float> row) const {
  const std::vector<float> embedding = widen(embeddings_[token], dtype_);
  std::ranges::fill(row, 0.0F);
  if (projection_.empty()) {
    add_multiple(1, embedding.data(), row);
  } else {
    for (std::size_t i = 0; i < embedding.size(); ++i) add_multiple(embedding[i], &projection_[i * row.size()], row);
  }
  if (!positions_.empty()) add_multiple(1, &positions_[position * row.size()], row);
}

}  // namespace halfweight
