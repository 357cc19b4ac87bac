#pragma once

#include "backend/cpu/kernels/tile.h"

namespace halfweight::cpu {

/// How many values ahead a stream of weights is fetched; hardware prefetchers alone leave bandwidth unused.
inline constexpr std::int64_t kPrefetchValues = 1024;

template <typename Isa, DType kType>
struct DenseSource {
  const Half* values = nullptr;

  void open(const MatrixView& matrix, std::int64_t panel) { values = matrix.values + matrix.offsets[panel]; }
  void begin(std::int64_t /*column*/) { __builtin_prefetch(values + kPrefetchValues); }
  typename Isa::Floats load(int /*vector*/) {
    values += Isa::kLanes;
    return Isa::template widen<kType>(values - Isa::kLanes);
  }
  [[nodiscard]] Upcoming upcoming() const { return {values, kDepth * kPanelRows * sizeof(Half)}; }
};

template <typename Isa, DType kType>
struct BitmapSource {
  const Half* values = nullptr;
  const std::uint32_t* masks = nullptr;
  std::uint32_t mask = 0;
  /// An index steps with one addition; a pointer would need a scaled one, which takes twice as long on AMD.
  std::int64_t at = 0;

  void open(const MatrixView& matrix, std::int64_t panel) {
    values = matrix.values + matrix.offsets[panel];
    masks = matrix.masks + (panel * matrix.columns);
    at = 0;
  }
  void begin(std::int64_t column) {
    if (column % 2 == 0) __builtin_prefetch(values + kPrefetchValues + at);  // About once a cache line.
    mask = *masks++;
  }
  typename Isa::Floats load(int vector) { return Isa::template expand<kType>(mask, vector, values, at); }
  /// A block at 50%.
  [[nodiscard]] Upcoming upcoming() const { return {values + at, kDepth * kPanelRows * sizeof(Half) / 2}; }
};

/// Tiles with slots are no source themselves: each block is expanded, and then multiplied as a dense one.
template <DType kType>
struct SlotBlocks {
  const MatrixView* matrix = nullptr;
  std::int64_t panel = 0;
  std::int64_t column = 0;

  void open(const MatrixView& view, std::int64_t index) { *this = {.matrix = &view, .panel = index}; }
};

template <typename Isa, DType kType>
void multiply_block(SlotBlocks<kType>& blocks, const Product& product) {
  static_assert(kDepth == format::kTileColumns);
  alignas(kCacheLine) PanelBlock block;  // NOLINT(*-member-init): expanding fills it.
  expand_slots(*blocks.matrix, blocks.panel, blocks.column, block);
  blocks.column += kDepth;
  DenseSource<Isa, kType> source{.values = block.data()};
  multiply_block<Isa>(source, product);
}

/// Writes one panel's sums to the task's output.
template <typename Isa>
void finish_panel(const LinearTask& task, std::int64_t panel, const float* sums) {
  const std::int64_t first = panel * kPanelRows;
  const std::int64_t count = std::min(kPanelRows, task.matrix.rows - first);
  float bias[kPanelRows] = {};
  if (task.bias != nullptr) std::copy_n(task.bias + first, count, bias);
  for (std::int64_t t = 0; t < task.tokens; ++t, sums += kPanelRows) {
    float* y = task.y + (t * task.matrix.rows) + first;
    for (std::int64_t r = 0; r < count; ++r) y[r] = (task.add ? y[r] : 0) + (sums[r] + bias[r]);
  }
}

template <typename Isa, typename Source>
void multiply_panels(const LinearTask& task) {
  // Inputs that outgrow the level 2 cache are fetched once for several panels. Otherwise weights are read in order.
  constexpr std::int64_t kCachedInputs = 1 << 16;
  constexpr std::int64_t kMaxTogether = 4;
  const std::int64_t columns = task.matrix.columns;
  const std::int64_t together = task.tokens * columns > kCachedInputs ? kMaxTogether : 1;
  const std::int64_t panel_sums = task.tokens * kPanelRows;
  alignas(kCacheLine) float sums[kMaxTogether * kTaskTokens * kPanelRows];
  Source sources[kMaxTogether];

  for (std::int64_t first = task.first_panel; first < task.end_panel; first += together) {
    const std::int64_t panels = std::min(together, task.end_panel - first);
    std::fill_n(sums, panels * panel_sums, 0.0F);
    for (std::int64_t p = 0; p < panels; ++p) sources[p].open(task.matrix, first + p);
    for (std::int64_t column = 0; column < columns; column += kDepth) {
      for (std::int64_t p = 0; p < panels; ++p) {
        multiply_block<Isa>(sources[p], {.rows = task.tokens,
                                         .depth = std::min(kDepth, columns - column),
                                         .x = task.x + (column / kDepth * task.x_block_stride),
                                         .y = sums + (p * panel_sums),
                                         .y_stride = kPanelRows});
      }
    }
    for (std::int64_t p = 0; p < panels; ++p) finish_panel<Isa>(task, first + p, sums + (p * panel_sums));
  }
}

template <typename Isa, DType kType>
void multiply_as(const LinearTask& task) {
  if (task.matrix.layout == Layout::kBitmap) return multiply_panels<Isa, BitmapSource<Isa, kType>>(task);
  if (has_slots(task.matrix.layout)) return multiply_panels<Isa, SlotBlocks<kType>>(task);
  multiply_panels<Isa, DenseSource<Isa, kType>>(task);
}

template <typename Isa>
void multiply(const LinearTask& task) {
  if (task.matrix.dtype == DType::kBFloat16) return multiply_as<Isa, DType::kBFloat16>(task);
  multiply_as<Isa, DType::kFloat16>(task);
}

}  // namespace halfweight::cpu
