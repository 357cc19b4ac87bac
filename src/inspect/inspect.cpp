#include "halfweight/inspect.h"

#include <algorithm>

#include "backend/devices.h"
#include "base/memory.h"
#include "engine/sizing.h"
#include "engine/validation.h"
#include "format/survey.h"
#include "model/model.h"
#include "model/quantization_of.h"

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
  return {.in_place = survey.nonzeros - survey.moves - survey.outliers,
          .slot_filled = survey.moves,
          .residual = survey.outliers,
          .dummies = survey.dummies};
}

std::int64_t cpu_bytes_of(const PlannedMatrix& planned, const WeightSummary& summary, DType dtype) {
  const bool same_tiles = planned.storage.format() == Format::kThreeLayer && summary.three_layer.in_place > 0;
  return same_tiles ? summary.bytes : bytes_on_cpu(planned, summary.nonzeros, dtype);
}

/// The memory that `survey_of` needs. Quantized weights are also held as levels, with up to five bytes for each group.
std::int64_t survey_bytes(const PlannedMatrix& planned) {
  const std::int64_t level_bytes = planned.weights() + (5 * planned.weights() / format::kGroupMultiple);
  return (planned.weights() * kHalfBytes) + (quantization_of(planned) ? level_bytes : 0);
}

format::Survey survey_of(const Model& model, const PlannedMatrix& planned, Half* buffer) {
  const DType dtype = model.plan.dtype;
  if (planned.quantization) {
    return format::survey(*planned.quantization, planned.read_quantized(*model.tensors, 0, planned.rows()),
                          planned.columns, dtype, planned.storage.format());
  }
  const std::span<Half> weights(buffer, planned.weights());
  planned.read_rows(*model.tensors, 0, dtype, weights);
  if (!planned.is_table()) return format::survey(weights, planned.rows(), planned.columns, dtype, planned.storage);
  return {.codec = "table16", .nonzeros = format::count_nonzeros(weights), .bytes = std::ssize(weights) * kHalfBytes};
}

/// Layers with a window hold a step's tokens beside it. Unless the options name the CPU, this is a GPU's step.
int longest_step(EngineOptions options) {
  if (options.device == Device::kAuto) options.device = Device::kCuda;
  return step_tokens(options);
}

MatrixReport survey_matrix(const Model& model, const PlannedMatrix& planned, Half* buffer) {
  const format::Survey survey = survey_of(model, planned, buffer);
  return {.name = planned.name,
          .rows = planned.rows(),
          .columns = planned.columns,
          .format = std::string(survey.codec),
          .summary = {planned.weights(), survey.nonzeros, survey.outliers, survey.bytes, layers_of(survey)}};
}

}  // namespace

double LayerCounts::share(std::int64_t count) const { return ratio(count, in_place + slot_filled + residual); }

double WeightSummary::sparsity() const { return ratio(weights - nonzeros, weights); }
double WeightSummary::bits_per_weight() const { return ratio(8 * bytes, weights); }
double WeightSummary::residual_share() const { return ratio(residuals, weights); }

ModelReport inspect(const ModelSource& source, const EngineOptions& options, const Progress& progress) {
  check_options(options, 0);
  const Model model = open_model(source, options);
  const Plan& plan = model.plan;
  const CacheGroups groups = cache_groups(plan, /*frees_windows=*/true);
  const CachePolicy policy = CachePolicy::of(groups, longest_step(options));
  check_context(options, model.max_positions, policy);
  ModelReport report{.family = model.family,
                     .dtype = plan.dtype,
                     .layers = static_cast<int>(plan.blocks.size()),
                     .max_model_len = model.max_positions,
                     .kv_bytes_per_token = 2 * plan.cache_channel_bytes() * plan.kv_heads * plan.head_dim,
                     .notices = model.notices};
  const std::int64_t pages =
      options.kv_cache_tokens > 0
          ? ceil_div<std::int64_t>(options.kv_cache_tokens, kPageTokens) * policy.groups()
          : policy.pages_for(options.max_model_len > 0 ? options.max_model_len : model.max_positions);
  report.kv_cache_bytes = pages * kPageTokens * groups.layers * report.kv_bytes_per_token / report.layers;

  const std::int64_t largest = std::ranges::max_element(plan.matrices, {}, &PlannedMatrix::weights)->weights();
  require_memory(survey_bytes(*std::ranges::max_element(plan.matrices, {}, survey_bytes)), "the model's largest matrix",
                 "free some memory");
  Buffer<Half> buffer(largest, Paging::kHuge);
  for (const PlannedMatrix& planned : plan.matrices) {
    const WeightSummary& summary = report.matrices.emplace_back(survey_matrix(model, planned, buffer.data())).summary;
    add(report.total, summary);
    if (planned.is_compressible()) add(report.blocks, summary);
    if (!planned.tied_to) report.dense_bytes += summary.weights * kHalfBytes;
    if (!plan.can_share(planned)) report.cpu_bytes += cpu_bytes_of(planned, summary, plan.dtype);
    if (progress) progress("Inspecting matrices", std::ssize(report.matrices), std::ssize(plan.matrices));
  }
  return report;
}

}  // namespace halfweight
