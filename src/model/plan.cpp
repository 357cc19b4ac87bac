#include "model/plan.h"

#include <algorithm>
#include <map>

#include "base/text.h"

namespace halfweight {
namespace {

Plan without_weights(Plan plan) {
  plan.matrices.clear();
  plan.norms.clear();
  plan.embedding.reset();
  plan.blocks.clear();
  plan.head.reset();
  return plan;
}

// Appends an entry of the whole plan's list to a partial plan's list, and returns its new index.
template <typename Entry>
std::size_t copy_entry(const std::vector<Entry>& from, std::size_t index, std::vector<Entry>& to) {
  to.push_back(from[index]);
  return to.size() - 1;
}

}  // namespace

int PlannedMatrix::rows() const {
  int total = 0;
  for (const MatrixPart& part : parts) total += part.rows;
  return total;
}

PlannedMatrix PlannedMatrix::expert(int index) const {
  const std::int64_t count = std::ssize(parts) / experts;
  return {.name = text(name, ".", index),
          .role = role == MatrixRole::kExpertsGateUp ? MatrixRole::kGateUp : MatrixRole::kDown,
          .in_block = in_block,
          .parts = {parts.begin() + (index * count), parts.begin() + ((index + 1) * count)},
          .columns = columns,
          .storage = storage,
          .quantization = quantization};
}

std::vector<float> Norm::read_weight(const TensorSource& source) const {
  if (weight.empty()) return {};
  std::vector<float> values = source.read_vector(weight);
  for (float& value : values) value = (value + weight_offset) * weight_scale;
  return values;
}

std::int64_t Plan::active_weights() const {
  std::int64_t weights = 0;
  for (const PlannedMatrix& matrix : matrices) {
    if (!matrix.is_table() && !matrix.holds_experts()) weights += matrix.weights();
  }
  for (const auto& [attention, mlp] : blocks) {
    if (!mlp.router) continue;
    weights += (matrices[mlp.up].weights() + matrices[mlp.down].weights()) / mlp.router->experts * mlp.router->chosen;
  }
  return weights;
}

int Plan::max_columns() const { return std::ranges::max_element(matrices, {}, &PlannedMatrix::columns)->columns; }

std::int64_t Plan::cache_channel_bytes() const {
  std::int64_t bytes = 0;
  for (const Block& block : blocks) {
    switch (block.attention.cache) {
      case CacheType::kHalf:
        bytes += sizeof(Half);
        break;
      case CacheType::kFp8:
        bytes += 1;
    }
  }
  return bytes;
}

bool Plan::is_quantized() const {
  return std::ranges::any_of(matrices, [](const PlannedMatrix& matrix) { return matrix.quantization.has_value(); });
}

void assign_storage(Plan& plan, Storage asked) {
  const bool quantized = plan.is_quantized();
  const std::optional<Quantization> rounding = format::rounding_of(asked.values(), plan.hidden_size);
  const auto has_those_values = [&](const PlannedMatrix& matrix) {
    return matrix.quantization && matrix.quantization->type == rounding->type;
  };
  if (quantized && rounding && std::ranges::none_of(plan.matrices, has_those_values)) {
    throw InvalidArgument(text("the checkpoint is quantized already, and is not rounded again to ",
                               name_of(asked.values()), "; use --values exact, or the model that it was made from"));
  }
  for (PlannedMatrix& matrix : plan.matrices) {
    if (matrix.role == MatrixRole::kRouter) {
      matrix.storage = Format::kDense;
      continue;
    }
    const bool rounds = matrix.in_block ? !quantized : !rounding && !matrix.is_table() && !matrix.quantization;
    matrix.storage = rounds ? asked : asked.format();
  }
}

Plan embedding_plan(const Plan& plan) {
  Plan part = without_weights(plan);
  Embedding& embedding = part.embedding.emplace(*plan.embedding);
  embedding.table = copy_entry(plan.matrices, embedding.table, part.matrices);
  for (std::optional<MatrixId>* id : {&embedding.positions, &embedding.projection}) {
    if (*id) *id = copy_entry(plan.matrices, **id, part.matrices);
  }
  return part;
}

std::vector<Plan> block_plans(const Plan& plan) {
  std::vector<Plan> parts(plan.blocks.size(), without_weights(plan));
  for (std::size_t layer = 0; Plan& part : parts) {
    auto& [attention, mlp] = part.blocks.emplace_back(plan.blocks[layer++]);
    MatrixId* const router = mlp.router ? &mlp.router->matrix : nullptr;
    for (MatrixId* id : {&attention.qkv, &attention.out, router, &mlp.up, &mlp.down}) {
      if (id != nullptr) *id = copy_entry(plan.matrices, *id, part.matrices);
    }
    for (NormId* id : {&attention.norm, &attention.query_norm, &attention.key_norm, &mlp.norm}) {
      *id = copy_entry(plan.norms, *id, part.norms);
    }
    for (std::optional<NormId>* id : {&attention.branch_norm, &mlp.branch_norm}) {
      if (*id) *id = copy_entry(plan.norms, **id, part.norms);
    }
  }
  return parts;
}

std::vector<PlannedTensor> tensors_of(const Plan& plan) {
  std::vector<PlannedTensor> tensors;
  std::map<std::string, std::size_t> indexes;
  // A name repeats for tied weights, and for each slice of a fused tensor. The last slice gives the whole shape.
  const auto add = [&](const std::string& name, std::vector<std::int64_t> shape, TensorRole role, float offset = 0) {
    if (name.empty()) return;
    const auto [index, is_new] = indexes.try_emplace(name, tensors.size());
    if (is_new) tensors.push_back({.name = name, .role = role, .offset = offset});
    tensors[index->second].shape = std::move(shape);
  };
  for (const PlannedMatrix& matrix : plan.matrices) {
    const TensorRole outside = matrix.is_table() ? TensorRole::kTable : TensorRole::kOuterMatrix;
    for (const MatrixPart& part : matrix.parts) {
      const int rows = part.first_row + ((part.rows - 1) * part.row_stride) + 1;
      std::vector<std::int64_t> shape = {rows};
      if (part.layout != TensorLayout::kMatrix) shape = {matrix.experts, rows / matrix.experts};
      const std::vector<std::int64_t> bias_shape = shape;
      shape.insert(shape.end() - (part.layout == TensorLayout::kExpertsTransposed ? 1 : 0), matrix.columns);
      add(part.weight, shape, matrix.is_compressible() ? TensorRole::kBlockMatrix : outside);
      add(part.bias, bias_shape, TensorRole::kBias);
    }
  }
  for (const Norm& norm : plan.norms) {
    add(norm.weight, {norm.size}, TensorRole::kNorm, norm.weight_offset);
    add(norm.bias, {norm.size}, TensorRole::kBias);
  }
  for (const Block& block : plan.blocks) add(block.attention.sinks, {plan.heads}, TensorRole::kBias);
  return tensors;
}

}  // namespace halfweight
