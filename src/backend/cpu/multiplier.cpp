#include "backend/cpu/multiplier.h"

#include "backend/cpu/tasks.h"

namespace halfweight::cpu {
namespace {

/// More tasks let the other threads make up for a delayed one, and fewer let each read a longer stream of weights.
constexpr std::int64_t kTasksPerThread = 8;

}  // namespace

Multiplier::Multiplier(const Kernels& kernels, std::int64_t max_tokens, std::int64_t max_columns)
    : kernels_(&kernels), input_(max_tokens * round_up(max_columns, kDepth), Paging::kHuge) {}

void Multiplier::set_input(const float* x, std::int64_t tokens, std::int64_t columns, const Normalizer& norm) {
  tokens_ = tokens;
  for_each_token(tokens, [&](std::int64_t t) {
    const float* row = x + (t * columns);
    const Normalizer::Moments moments = norm.measure(*kernels_, row);
    for (std::int64_t first = 0; first < columns; first += kDepth) {
      norm.apply(row, moments, first, std::min(kDepth, columns - first),
                 input_.data() + (first * tokens) + (t * kDepth));
    }
  });
}

void Multiplier::multiply(const MatrixView& matrix, std::span<const float> bias, float* y, Write write) const {
  if (tokens_ == 0) return;
  const std::int64_t panels = ceil_div(matrix.rows, kPanelRows);
  const std::int64_t token_parts = ceil_div(tokens_, kTaskTokens);
  const std::int64_t panel_parts = std::min(panels, kTasksPerThread * thread_count());
  run_tasks(token_parts * panel_parts, [&](std::int64_t task) {
    const std::int64_t token_part = task / panel_parts;
    const std::int64_t panel_part = task % panel_parts;
    const std::int64_t first_token = token_part * tokens_ / token_parts;
    kernels_->multiply({.matrix = matrix,
                        .first_panel = panel_part * panels / panel_parts,
                        .end_panel = (panel_part + 1) * panels / panel_parts,
                        .tokens = ((token_part + 1) * tokens_ / token_parts) - first_token,
                        .x = input_.data() + (first_token * kDepth),
                        .x_block_stride = tokens_ * kDepth,
                        .bias = bias.empty() ? nullptr : bias.data(),
                        .y = y + (first_token * matrix.rows),
                        .add = write == Write::kAdd});
  });
}

}  // namespace halfweight::cpu
