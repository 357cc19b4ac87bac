#include "backend/cpu/weights.h"

#include "base/parallel.h"
#include "format/fp8_activations.h"
#include "format/fp8_cache.h"
#include "model/quantization_of.h"

namespace halfweight::cpu {
namespace {

bool needs_fp8_copy(const PlannedMatrix& planned, int max_tokens) {
  return planned.fp8_activations && !format::keeps_fp8_levels(quantization_of(planned)) &&
         max_tokens >= format::least_fp8_tokens(quantization_of(planned));
}

/// A GPU rounds these weights anew in each step. The CPU has no FP8 arithmetic to repay that, so it keeps them.
Matrix round_rows_to_fp8(const Matrix& matrix) {
  const MatrixView& view = matrix.view();
  const auto read = [&](std::int64_t first_row, std::int64_t rows, QuantizedRows& out) {
    out.levels.resize(rows * view.columns);
    out.scales.resize(rows);
    parallel_for(rows, [&](std::int64_t r) {
      std::vector<float> row(view.columns);
      matrix.read_row(first_row + r, row.data());
      std::uint32_t largest = 0;
      for (float& weight : row) {
        weight = to_float(to_half(weight, view.dtype), view.dtype);
        largest = std::max(largest, format::Fp8Scale::magnitude(weight));
      }
      const format::Fp8Scale scale(largest);
      out.scales[r] = scale.value();
      std::ranges::transform(row, &out.levels[r * view.columns], [&](float weight) { return scale.level(weight); });
    });
  };
  return {view.rows, view.columns, view.dtype, Format::kDense, {.type = format::LevelType::kFp8}, read};
}

/// Experts are packed as one tall matrix where they can be, since thousands of small ones would lack huge pages.
void pack(const PlannedMatrix& planned, const TensorSource& tensors, DType dtype, LoadedMatrix& loaded) {
  const std::int64_t rows = planned.expert_rows();
  const bool as_one = planned.experts == 1 || rows % format::kTileRows == 0;
  for (int expert = 0; expert < planned.experts; ++expert) {
    if (expert == 0 || !as_one) {
      loaded.packed.push_back(
          std::make_shared<Matrix>(load_matrix(as_one ? planned : planned.expert(expert), tensors, dtype)));
    }
    loaded.views.push_back(loaded.packed.back()->view().slice(as_one ? expert * rows : 0, rows));
  }
}

std::vector<float> key_offsets(const Plan& plan, const Attention& attention, std::span<const float> qkv_bias) {
  const bool has_key_norm = !plan.norms[attention.key_norm].weight.empty();
  if (attention.cache != CacheType::kFp8 || qkv_bias.empty() ||
      !format::offsets_keys(has_key_norm, attention.score_cap != 0, !attention.sinks.empty())) {
    return {};
  }
  const Rope& rope = plan.ropes[attention.rope];
  const std::size_t head_dim = plan.head_dim;
  const std::size_t pairs = rope.frequencies.size();
  std::vector<float> offsets;
  for (const float bias : qkv_bias.subspan(plan.heads * head_dim, plan.kv_heads * head_dim)) {
    const std::size_t channel = offsets.size() % head_dim;
    const float frequency = channel < 2 * pairs ? rope.frequencies[rope.adjacent ? channel / 2 : channel % pairs] : 0;
    offsets.push_back(format::key_offset(bias, frequency, rope.scale));
  }
  return offsets;
}

}  // namespace

Weights load_weights(const Plan& plan, const TensorSource& tensors, int max_tokens, const Progress& progress) {
  std::int64_t total = 0;
  std::int64_t expected_bytes = 0;
  for (const PlannedMatrix& planned : plan.matrices) {
    if (plan.can_share(planned)) continue;
    total += planned.weights();
    // A quantized matrix counts as dense: some checkpoints store it transposed, where a few rows cost as much as all.
    const std::int64_t nonzeros = planned.quantization ? planned.weights()
                                                       : estimate_nonzeros(planned.rows(), planned.columns,
                                                                           reader_of(planned, tensors, plan.dtype));
    expected_bytes += packed_bytes(planned, nonzeros, plan.dtype);
    if (needs_fp8_copy(planned, max_tokens)) expected_bytes += planned.weights();
  }
  require_weight_memory(expected_bytes);

  Weights weights;
  Footprint& footprint = weights.footprint;
  for (const Norm& norm : plan.norms) footprint.weight_bytes += weights.norms.emplace_back(norm, tensors).bytes();
  footprint.step_weight_bytes = footprint.weight_bytes;
  std::int64_t done = 0;
  for (const PlannedMatrix& planned : plan.matrices) {
    const bool shared = plan.can_share(planned);
    LoadedMatrix& loaded = weights.matrices.emplace_back(LoadedMatrix{.bias = planned.read_bias(tensors)});
    if (shared) {
      loaded.packed = weights.matrices[*planned.tied_to].packed;
      loaded.views = weights.matrices[*planned.tied_to].views;
    } else {
      pack(planned, tensors, plan.dtype, loaded);
    }
    if (planned.fp8_activations) loaded.least_fp8_tokens = format::least_fp8_tokens(quantization_of(planned));
    if (needs_fp8_copy(planned, max_tokens))
      footprint.weight_bytes += loaded.fp8_copy.emplace(round_rows_to_fp8(*loaded.packed.front())).bytes();

    auto bytes = static_cast<std::int64_t>(std::span(loaded.bias).size_bytes());
    for (const auto& matrix : loaded.packed) bytes += matrix->bytes();
    footprint.step_weight_bytes += footprint.matrix_bytes.emplace_back(planned.is_table() ? 0 : bytes);
    if (shared) continue;
    footprint.weight_bytes += bytes;
    done += planned.weights();
    if (progress) progress("Loading weights", done, total);
  }
  for (const auto& [attention, mlp] : plan.blocks) {
    weights.layers.push_back(
        {.sinks = attention.sinks.empty() ? std::vector<float>() : tensors.read_vector(attention.sinks),
         .key_offsets = key_offsets(plan, attention, weights.matrices[attention.qkv].bias)});
  }
  return weights;
}

}  // namespace halfweight::cpu
