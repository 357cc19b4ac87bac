#include "backend/cpu/multiplier.h"

#include "backend/cpu/tasks.h"

namespace halfweight::cpu {
namespace {

/// More tasks let the other threads make up for a delayed one, and fewer let each read a longer stream of weights.
constexpr std::int64_t kTasksPerThread = 8;

bool takes_digits(const MatrixView& matrix) { return matrix.codec.values == ValueCode::kInt4; }

}  // namespace

Multiplier::Multiplier(const Kernels& kernels, std::int64_t max_tokens, std::int64_t max_columns)
    : kernels_(&kernels),
      input_(max_tokens * round_up(max_columns, kDepth), Paging::kHuge),
      arranged_(max_tokens * round_up(max_columns, kDepth), Paging::kHuge) {}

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

void Multiplier::arrange_input(const MatrixView& matrix) {
  static_assert(sizeof(DigitChunk) <= kChunkColumns * sizeof(float));
  const std::int32_t* order = matrix.groups.column_order;
  const std::int64_t chunks = ceil_div(matrix.columns, kChunkColumns);
  for_each_token(tokens_, [&](std::int64_t t) {
    const auto at = [&](std::uint64_t c) { return (((c / kDepth * tokens_) + t) * kDepth) + (c % kDepth); };
    for (std::int64_t first = 0; first < matrix.columns; first += kDepth) {
      const std::int64_t count = std::min(kDepth, matrix.columns - first);
      float* block = input_.data() + at(first);
      float gathered[kDepth];
      if (order != nullptr) {
        block = takes_digits(matrix) ? gathered : arranged_.data() + at(first);
        for (std::int64_t c = 0; c < count; ++c) block[c] = input_.data()[at(order[first + c])];
      }
      if (!takes_digits(matrix)) continue;
      std::fill(block + count, block + round_up(count, kChunkColumns), 0.0F);
      kernels_->split(matrix, block, count,
                      reinterpret_cast<DigitChunk*>(arranged_.data()) + (t * chunks) + (first / kChunkColumns));
    }
  });
}

void Multiplier::multiply(const MatrixView& matrix, std::span<const float> bias, float* y, Write write) {
  if (tokens_ == 0) return;
  const bool arranges = takes_digits(matrix) || matrix.groups.column_order != nullptr;
  if (arranges) arrange_input(matrix);
  const float* x = (arranges ? arranged_ : input_).data();
  const std::int64_t panels = ceil_div(matrix.rows, kPanelRows);
  const std::int64_t token_parts = ceil_div(tokens_, kTaskTokens);
  const std::int64_t panel_parts = std::min(panels, kTasksPerThread * thread_count());
  run_tasks(token_parts * panel_parts, [&](std::int64_t task) {
    const std::int64_t token_part = task / panel_parts;
    const std::int64_t panel_part = task % panel_parts;
    const std::int64_t first_token = token_part * tokens_ / token_parts;
    kernels_->multiply(
        {.matrix = matrix,
         .first_panel = panel_part * panels / panel_parts,
         .end_panel = (panel_part + 1) * panels / panel_parts,
         .tokens = ((token_part + 1) * tokens_ / token_parts) - first_token,
         .x = x + (first_token * kDepth),
         .x_block_stride = tokens_ * kDepth,
         .digits = reinterpret_cast<const DigitChunk*>(x) + (first_token * ceil_div(matrix.columns, kChunkColumns)),
         .bias = bias.empty() ? nullptr : bias.data(),
         .y = y + (first_token * matrix.rows),
         .add = write == Write::kAdd});
  });
}

}  // namespace halfweight::cpu
