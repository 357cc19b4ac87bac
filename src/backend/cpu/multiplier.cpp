#include "backend/cpu/multiplier.h"

#include "backend/cpu/tasks.h"
#include "format/fp8_activations.h"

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

void Multiplier::set_row(std::int64_t token, const float* row, const Normalizer& norm) {
  const Normalizer::Moments moments = norm.measure(*kernels_, row);
  for (std::int64_t first = 0; first < columns_; first += kDepth)
    norm.apply(row, moments, first, std::min(kDepth, columns_ - first), input_.data() + at(token, first));
}

void Multiplier::set_input(const float* x, std::int64_t tokens, std::int64_t columns, const Normalizer& norm) {
  tokens_ = tokens;
  columns_ = columns;
  for_each_token(tokens_, [&](std::int64_t t) { set_row(t, x + (t * columns), norm); });
}

void Multiplier::gather_input(const float* x, std::span<const int> rows, std::int64_t columns) {
  constexpr std::int64_t kCopiesPerTask = 16;
  tokens_ = std::ssize(rows);
  columns_ = columns;
  for_each_token(tokens_, [&](std::int64_t t) { set_row(t, x + (rows[t] * columns), {}); }, kCopiesPerTask);
}

void Multiplier::round_input_to_fp8() {
  for_each_token(tokens_, [&](std::int64_t t) {
    thread_local std::vector<float> row;
    row.resize(columns_);
    for (std::int64_t first = 0; first < columns_; first += kDepth)
      std::copy_n(input_.data() + at(t, first), std::min(kDepth, columns_ - first), &row[first]);
    format::round_to_fp8(std::span(row));
    set_row(t, row.data(), {});
  });
}

void Multiplier::arrange_input(const MatrixView& matrix) {
  static_assert(sizeof(DigitChunk) <= kChunkColumns * sizeof(float));
  const std::int32_t* order = matrix.groups.column_order;
  const std::int64_t chunks = ceil_div(matrix.columns, kChunkColumns);
  for_each_token(tokens_, [&](std::int64_t t) {
    for (std::int64_t first = 0; first < matrix.columns; first += kDepth) {
      const std::int64_t count = std::min(kDepth, matrix.columns - first);
      float* block = input_.data() + at(t, first);
      float gathered[kDepth];
      if (order != nullptr) {
        block = takes_digits(matrix) ? gathered : arranged_.data() + at(t, first);
        for (std::int64_t c = 0; c < count; ++c) block[c] = input_.data()[at(t, order[first + c])];
      }
      if (!takes_digits(matrix)) continue;
      std::fill(block + count, block + round_up(count, kChunkColumns), 0.0F);
      kernels_->split(matrix, block, count,
                      reinterpret_cast<DigitChunk*>(arranged_.data()) + (t * chunks) + (first / kChunkColumns));
    }
  });
}

void Multiplier::multiply(const MatrixView& matrix, std::span<const float> bias, float* y, Write write) {
  const GemmGroup all{.matrix = &matrix, .bias = bias, .tokens = tokens_};
  if (tokens_ > 0) multiply(std::span(&all, 1), y, write);
}

void Multiplier::multiply(std::span<const GemmGroup> groups, float* y, Write write) {
  const MatrixView& shape = *groups.front().matrix;
  const bool arranges = takes_digits(shape) || shape.groups.column_order != nullptr;
  if (arranges) arrange_input(shape);
  const float* x = (arranges ? arranged_ : input_).data();
  const std::int64_t panels = ceil_div(shape.rows, kPanelRows);
  // A group's matrix is cut into more parts the more tokens it has, so that all tasks take about as long.
  const auto panel_parts_of = [&, all_parts = kTasksPerThread * thread_count()](const GemmGroup& group) {
    return std::min(panels, ceil_div(all_parts * group.tokens, tokens_));
  };
  task_ends_.clear();
  std::int64_t tasks = 0;
  for (const GemmGroup& group : groups)
    task_ends_.push_back(tasks += ceil_div(group.tokens, kTaskTokens) * panel_parts_of(group));

  run_tasks(tasks, [&](std::int64_t task) {
    const auto end = std::ranges::upper_bound(task_ends_, task);
    const GemmGroup& group = groups[end - task_ends_.begin()];
    const std::int64_t token_parts = ceil_div(group.tokens, kTaskTokens);
    const std::int64_t panel_parts = panel_parts_of(group);
    task -= *end - (token_parts * panel_parts);
    const std::int64_t token_part = task / panel_parts;
    const std::int64_t panel_part = task % panel_parts;
    const std::int64_t first_token = group.first_token + (token_part * group.tokens / token_parts);
    const std::int64_t end_token = group.first_token + ((token_part + 1) * group.tokens / token_parts);
    kernels_->multiply(
        {.matrix = *group.matrix,
         .first_panel = panel_part * panels / panel_parts,
         .end_panel = (panel_part + 1) * panels / panel_parts,
         .tokens = end_token - first_token,
         .x = x + (first_token * kDepth),
         .x_block_stride = tokens_ * kDepth,
         .digits = reinterpret_cast<const DigitChunk*>(x) + (first_token * ceil_div(shape.columns, kChunkColumns)),
         .bias = group.bias.empty() ? nullptr : group.bias.data(),
         .y = y + (first_token * shape.rows),
         .add = write == Write::kAdd});
  });
}

}  // namespace halfweight::cpu
