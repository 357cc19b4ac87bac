#include "halfweight/inspect.h"

#include <algorithm>

#include "backend/cpu/layout.h"
#include "backend/cpu/memory.h"
#include "base/text.h"
#include "engine/sizing.h"
#include "engine/validation.h"
#include "format/survey.h"
#include "model/decoder.h"
#include "model/model.h"

namespace halfweight {
namespace {

constexpr std::int64_t kHalfBytes = sizeof(Half);

double ratio(std::int64_t part, std::int64_t whole) {
  return whole > 0 ? static_cast<double>(part) / static_cast<double>(whole) : 0;
}

void add(WeightSummary& sum, const WeightSummary& term) {
  sum.weights += term.weights;
  sum.nonzeros += term.nonzeros;
  sum.residuals += term.residuals;
  sum.bytes += term.bytes;
  sum.three_layer.in_place += term.three_layer.in_place;
  sum.three_layer.slot_filled += term.three_layer.slot_filled;
  sum.three_layer.residual += term.three_layer.residual;
  sum.three_layer.dummies += term.three_layer.dummies;
}

LayerCounts layers_of(const format::Survey& survey) {
  if (!survey.has_slots) return {};
  return {.in_place = survey.nonzeros - survey.moves - survey.residuals,
          .slot_filled = survey.moves,
          .residual = survey.residuals,
          .dummies = survey.dummies};
}

std::int64_t cpu_bytes_of(const MatrixReport& matrix, DType dtype, Storage storage) {
  const bool same_tiles = storage.format() == Format::kThreeLayer && matrix.summary.three_layer.in_place > 0;
  return same_tiles ? matrix.summary.bytes
                    : cpu::packed_bytes(matrix.rows, matrix.columns, matrix.summary.nonzeros, dtype, storage);
}

struct Entry {
  std::string name;
  const Linear* linear = nullptr;
  TensorRole role = TensorRole::kBlockMatrix;

  [[nodiscard]] std::int64_t weights() const { return std::int64_t{linear->rows()} * linear->columns; }
};

// Names the matrices of a plan's operations, which it must see in order.
struct Namer {
  int layer = -1;
  /// What the next `Project` is.
  std::string projection = "project_in";

  std::string operator()(const Embed& /*unused*/) const { return "embedding"; }
  std::string operator()(const Attend& /*unused*/) {
    projection = text("layers.", ++layer, ".attention_out");
    return text("layers.", layer, ".qkv");
  }
  std::string operator()(const Gate& gate) {
    if (gate.activation == Activation::kNone) return "project_out";
    projection = text("layers.", layer, ".down");
    return text("layers.", layer, gate.activation == Activation::kSwiGlu ? ".gate_up" : ".up");
  }
  std::string operator()(const Project& /*unused*/) const { return projection; }
  std::string operator()(const Head& /*unused*/) const { return "head"; }
};

std::vector<Entry> entries_of(const Plan& plan) {
  std::vector<Entry> entries;
  Namer namer;
  for (const Operation& operation : plan.operations) {
    entries.push_back({std::visit(namer, operation), &matrix_of(operation), role_of(plan, operation)});
    if (const auto* embed = std::get_if<Embed>(&operation); embed != nullptr && !embed->positions.parts.empty()) {
      entries.push_back({"positions", &embed->positions, TensorRole::kEmbedding});
    }
  }
  return entries;
}

MatrixReport survey_matrix(const Model& model, const Entry& entry, Storage storage, std::span<Half> buffer) {
  const Linear& linear = *entry.linear;
  const std::span<Half> weights = buffer.first(entry.weights());
  linear.read_rows(*model.tensors, 0, model.plan.dtype, weights);
  const format::Survey survey = entry.role == TensorRole::kEmbedding
                                    ? format::Survey{.codec = "table16",
                                                     .nonzeros = format::count_nonzeros(weights),
                                                     .bytes = std::ssize(weights) * kHalfBytes}
                                    : format::survey(weights, linear.rows(), linear.columns, model.plan.dtype, storage);
  return {.name = entry.name,
          .rows = linear.rows(),
          .columns = linear.columns,
          .format = std::string(survey.codec),
          .summary = {std::ssize(weights), survey.nonzeros, survey.residuals, survey.bytes, layers_of(survey)}};
}

}  // namespace

double LayerCounts::share(std::int64_t count) const { return ratio(count, in_place + slot_filled + residual); }

double WeightSummary::sparsity() const { return ratio(weights - nonzeros, weights); }
double WeightSummary::bits_per_weight() const { return ratio(8 * bytes, weights); }
double WeightSummary::residual_share() const { return ratio(residuals, weights); }

ModelReport inspect(const ModelSource& source, const EngineOptions& options, const Progress& progress) {
  check_options(options, 0);
  const Model model = open_model(source, options.dtype);
  check_context(options, model.max_positions);
  const Storage storage = storage_of(options);
  const Plan& plan = model.plan;
  ModelReport report{.family = model.family,
                     .dtype = plan.dtype,
                     .layers = plan.cache_layers,
                     .max_model_len = model.max_positions,
                     .kv_bytes_per_token = 2 * kHalfBytes * plan.cache_layers * plan.kv_heads * plan.head_dim,
                     .notices = model.notices};

  const std::vector<Entry> entries = entries_of(plan);
  const std::int64_t largest = std::ranges::max_element(entries, {}, &Entry::weights)->weights();
  cpu::require_memory(largest * kHalfBytes, "the model's largest matrix", "free some memory");
  cpu::Buffer<Half> buffer(largest, cpu::Paging::kHuge);
  const std::string& embedding = matrix_of(plan.operations.front()).parts.front().weight;
  for (const Entry& entry : entries) {
    const MatrixReport& matrix =
        report.matrices.emplace_back(survey_matrix(model, entry, storage, std::span(buffer.data(), largest)));
    const WeightSummary& summary = matrix.summary;
    const bool is_tied = entry.role == TensorRole::kHead && entry.linear->parts.front().weight == embedding;

    add(report.total, summary);
    if (entry.role == TensorRole::kBlockMatrix) add(report.blocks, summary);
    if (!is_tied) report.dense_bytes += summary.weights * kHalfBytes;
    // The CPU looks tokens up in a packed matrix of exact values, which a tied head shares unless it is quantized.
    if (!is_tied || storage.values() != Values::kExact) {
      report.cpu_bytes +=
          cpu_bytes_of(matrix, plan.dtype, entry.role == TensorRole::kEmbedding ? storage.format() : storage);
    }
    if (progress) progress("Inspecting matrices", std::ssize(report.matrices), std::ssize(entries));
  }
  return report;
}

}  // namespace halfweight
