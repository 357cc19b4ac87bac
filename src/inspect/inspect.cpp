#include "halfweight/inspect.h"

#include <algorithm>

#include "backend/cpu/layout.h"
#include "backend/cpu/memory.h"
#include "base/text.h"
#include "engine/sizing.h"
#include "engine/validation.h"
#include "format/survey.h"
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
}

// Names the matrices of a plan's operations, which it must see in order.
struct Namer {
  int layer = -1;
  /// What the next `Project` ends.
  std::string_view projection;

  std::string operator()(const Embed& /*unused*/) const { return "embedding"; }
  std::string operator()(const Attend& /*unused*/) {
    projection = "attention_out";
    return text("layers.", ++layer, ".qkv");
  }
  std::string operator()(const Gate& /*unused*/) {
    projection = "down";
    return text("layers.", layer, ".gate_up");
  }
  std::string operator()(const Project& /*unused*/) const { return text("layers.", layer, ".", projection); }
  std::string operator()(const Head& /*unused*/) const { return "head"; }
};

std::int64_t weights_of(const Operation& operation) {
  return std::int64_t{matrix_of(operation).rows()} * matrix_of(operation).columns;
}

MatrixReport survey_matrix(const Model& model, const Operation& operation, Format format, std::span<Half> buffer) {
  const Linear& linear = matrix_of(operation);
  const std::span<Half> weights = buffer.first(weights_of(operation));
  linear.read_rows(*model.tensors, 0, model.plan.dtype, weights);
  const format::Survey survey =
      std::holds_alternative<Embed>(operation)
          ? format::Survey{.codec = "table16",
                           .nonzeros = std::ranges::count_if(weights, [](Half value) { return (value & 0x7FFF) != 0; }),
                           .bytes = std::ssize(weights) * kHalfBytes}
          : format::survey(weights, linear.rows(), linear.columns, model.plan.dtype, format);
  return {.rows = linear.rows(),
          .columns = linear.columns,
          .format = std::string(survey.codec),
          .summary = {std::ssize(weights), survey.nonzeros, survey.residuals, survey.bytes}};
}

}  // namespace

double WeightSummary::sparsity() const { return ratio(weights - nonzeros, weights); }
double WeightSummary::bits_per_weight() const { return ratio(8 * bytes, weights); }
double WeightSummary::residual_share() const { return ratio(residuals, weights); }

ModelReport inspect(const ModelSource& source, const EngineOptions& options, const Progress& progress) {
  check_options(options, 0);
  const Model model = open_model(source, options.dtype);
  check_context(options, model.max_positions);
  const Format format = options.format;
  const Plan& plan = model.plan;
  ModelReport report{.family = model.family,
                     .dtype = plan.dtype,
                     .layers = plan.cache_layers,
                     .max_model_len = model.max_positions,
                     .kv_bytes_per_token = 2 * kHalfBytes * plan.cache_layers * plan.kv_heads * plan.head_dim,
                     .notices = model.notices};

  const std::int64_t largest = weights_of(*std::ranges::max_element(plan.operations, {}, weights_of));
  cpu::require_memory(largest * kHalfBytes, "the model's largest matrix", "free some memory");
  cpu::Buffer<Half> buffer(largest, cpu::Paging::kHuge);
  const std::string& embedding = matrix_of(plan.operations.front()).parts.front().weight;
  Namer namer;
  for (const Operation& operation : plan.operations) {
    MatrixReport& matrix =
        report.matrices.emplace_back(survey_matrix(model, operation, format, std::span(buffer.data(), largest)));
    matrix.name = std::visit(namer, operation);
    const WeightSummary& summary = matrix.summary;
    const bool is_table = std::holds_alternative<Embed>(operation);
    const bool is_head = std::holds_alternative<Head>(operation);
    const bool is_tied = is_head && matrix_of(operation).parts.front().weight == embedding;

    add(report.total, summary);
    if (!is_table && !is_head) add(report.blocks, summary);
    if (!is_tied) {  // The CPU looks tokens up in the packed matrix, which a tied head shares.
      report.dense_bytes += summary.weights * kHalfBytes;
      report.cpu_bytes += cpu::packed_bytes(matrix.rows, matrix.columns, summary.nonzeros, format);
    }
    if (progress) progress("Inspecting matrices", std::ssize(report.matrices), std::ssize(plan.operations));
  }
  return report;
}

}  // namespace halfweight
