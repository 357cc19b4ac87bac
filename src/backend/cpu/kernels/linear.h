#pragma once

#include "backend/cpu/kernels/groups.h"
#include "backend/cpu/kernels/int4.h"
#include "backend/cpu/kernels/tile.h"

namespace halfweight::cpu {

template <typename Isa>
struct LevelCode {
  using Value = std::int8_t;

  static typename Isa::Floats widen(const Value* levels) { return Isa::widen_levels(levels); }
  static typename Isa::Floats expand(std::uint32_t mask, int vector, const Value* levels, std::int64_t& at) {
    return Isa::expand_levels(mask, vector, levels, at);
  }
};

template <typename Isa, typename Code>
struct DenseSource {
  using Value = typename Code::Value;
  const Value* values = nullptr;

  void open(const MatrixView& matrix, std::int64_t panel) { values = matrix.panel_values<Value>(panel); }
  void begin(std::int64_t /*column*/) { prefetch(values); }
  typename Isa::Floats load(int /*vector*/) {
    values += Isa::kLanes;
    return Code::widen(values - Isa::kLanes);
  }
  [[nodiscard]] Upcoming upcoming() const { return {values, kDepth * kPanelRows * sizeof(Value)}; }
};

template <typename Isa, bool kCodesZeros>
struct PlanesSource {
  PlanesCursor cursor;
  typename Isa::Plane lows{};
  typename Isa::Plane highs{};

  void open(const MatrixView& matrix, std::int64_t panel) {
    cursor = PlanesCursor(matrix.panel_values<PlanesHead>(panel));
  }
  void begin(std::int64_t /*column*/) {
    prefetch(cursor.lows());
    lows = Isa::load_plane(cursor.lows());
    highs = Isa::decode_highs(cursor.codes(), cursor.base());
    if constexpr (kCodesZeros) highs = Isa::restore_zeros(lows, highs, cursor.base());
    if (cursor.is_escaped()) [[unlikely]] {
      highs = Isa::load_plane(cursor.take_escape());
    }
    cursor.advance();
  }
  typename Isa::Floats load(int vector) { return Isa::join_planes(lows, highs, vector); }
  [[nodiscard]] Upcoming upcoming() const { return {cursor.lows(), kDepth * kPlanesColumnBytes}; }
};

template <typename Isa, typename Code>
struct BitmapSource {
  using Value = typename Code::Value;
  /// The columns whose values can fill a cache line.
  static constexpr std::int64_t kLineColumns = kCacheLine / (kPanelRows * sizeof(Value));
  const Value* values = nullptr;
  const std::uint32_t* masks = nullptr;
  std::uint32_t mask = 0;
  /// How many values of the current column have been read.
  std::int64_t at = 0;

  void open(const MatrixView& matrix, std::int64_t panel) {
    values = matrix.panel_values<Value>(panel);
    masks = matrix.masks + (panel * matrix.columns);
    at = 0;
  }
  void begin(std::int64_t column) {
    values += at;
    at = 0;
    if (column % kLineColumns == 0) prefetch(values);
    mask = *masks++;
  }
  typename Isa::Floats load(int vector) { return Code::expand(mask, vector, values, at); }
  /// The size of the next block is not known, so this assumes that half of its weights are zero.
  [[nodiscard]] Upcoming upcoming() const { return {values + at, kDepth * kPanelRows * sizeof(Value) / 2}; }
};

/// Three-layer and 2:4 tiles cannot be read by columns, so each block is expanded and then multiplied as a dense one.
template <DType kType>
struct SlotBlocks {
  const MatrixView* matrix = nullptr;
  std::int64_t panel = 0;
  std::int64_t column = 0;

  void open(const MatrixView& view, std::int64_t index) { *this = {.matrix = &view, .panel = index}; }
};

template <typename Isa, DType kType>
void multiply_block(SlotBlocks<kType>& blocks, const Gemm& gemm) {
  static_assert(kDepth == format::kTileColumns);
  alignas(kCacheLine) PanelBlock block;  // NOLINT(*-member-init): expanding fills it.
  expand_slots(*blocks.matrix, blocks.panel, blocks.column, block);
  blocks.column += kDepth;
  DenseSource<Isa, ExactCode<Isa, kType>> source{.values = block.data()};
  multiply_block<Isa>(source, gemm);
}

/// The epilogue: applies the row scales and the bias to one panel's sums, and writes them to the task's output.
template <typename Isa>
void write_panel(const LinearTask& task, std::int64_t panel, float* sums) {
  const std::int64_t first = panel * kPanelRows;
  const std::int64_t count = std::min(kPanelRows, task.matrix.rows - first);
  float bias[kPanelRows] = {};
  if (task.bias != nullptr) std::copy_n(task.bias + first, count, bias);
  if (task.matrix.codec.values == ValueCode::kInt8) {
    const float unit = format::kLevelUnit / (is_bitmap(task.matrix.codec) ? Isa::kExpandedLevel : 1);
    for (std::int64_t i = 0; i < task.tokens * kPanelRows; i += Isa::kLanes) {
      store<Isa>(sums + i, load<Isa>(sums + i) * unit * load<Isa>(task.matrix.scales + first + (i % kPanelRows)));
    }
  }
  for (std::int64_t t = 0; t < task.tokens; ++t, sums += kPanelRows) {
    float* y = task.y + (t * task.matrix.rows) + first;
    for (std::int64_t r = 0; r < count; ++r) y[r] = (task.add ? y[r] : 0) + (sums[r] + bias[r]);
  }
}

/// The most panels that share one pass over the inputs.
inline constexpr std::int64_t kMaxTogether = 4;

/// Adds the task's products with `panels` panels, from `first_panel` on, to `sums`, which are [panel][token][row].
using PanelsGemm = void (*)(const LinearTask& task, std::int64_t first_panel, std::int64_t panels, float* sums);

template <typename Isa>
void multiply_task(const LinearTask& task, PanelsGemm gemm) {
  // Inputs that outgrow the level 2 cache are fetched once for several panels. Otherwise weights are read in order.
  constexpr std::int64_t kCachedInputs = 1 << 16;
  const std::int64_t together = task.tokens * task.matrix.columns > kCachedInputs ? kMaxTogether : 1;
  const std::int64_t panel_sums = task.tokens * kPanelRows;
  alignas(kCacheLine) float sums[kMaxTogether * kTaskTokens * kPanelRows];
  for (std::int64_t first = task.first_panel; first < task.end_panel; first += together) {
    const std::int64_t panels = std::min(together, task.end_panel - first);
    std::fill_n(sums, panels * panel_sums, 0.0F);
    gemm(task, first, panels, sums);
    for (std::int64_t p = 0; p < panels; ++p) write_panel<Isa>(task, first + p, sums + (p * panel_sums));
  }
}

/// The `PanelsGemm` for weights that a source decodes to fp32.
template <typename Isa, typename Source>
void multiply_sources(const LinearTask& task, std::int64_t first_panel, std::int64_t panels, float* sums) {
  const std::int64_t columns = task.matrix.columns;
  Source sources[kMaxTogether];
  for (std::int64_t p = 0; p < panels; ++p) sources[p].open(task.matrix, first_panel + p);
  for (std::int64_t column = 0; column < columns; column += kDepth) {
    for (std::int64_t p = 0; p < panels; ++p) {
      multiply_block<Isa>(sources[p], {.rows = task.tokens,
                                       .depth = std::min(kDepth, columns - column),
                                       .x = task.x + (column / kDepth * task.x_block_stride),
                                       .y = sums + (p * task.tokens * kPanelRows),
                                       .y_stride = kPanelRows});
    }
  }
}

template <typename Isa, typename Source>
void multiply_panels(const LinearTask& task) {
  multiply_task<Isa>(task, multiply_sources<Isa, Source>);
}

template <typename Isa, typename Code>
void multiply_coded(const LinearTask& task) {
  switch (task.matrix.codec.mask) {
    case Mask::kDense:
      return multiply_panels<Isa, DenseSource<Isa, Code>>(task);
    case Mask::kBitmap:
      return multiply_panels<Isa, BitmapSource<Isa, Code>>(task);
    case Mask::kTwoFour:
    case Mask::kThreeLayer:
      if (task.matrix.dtype == DType::kBFloat16) return multiply_panels<Isa, SlotBlocks<DType::kBFloat16>>(task);
      return multiply_panels<Isa, SlotBlocks<DType::kFloat16>>(task);
  }
}

template <typename Isa>
void multiply(const LinearTask& task) {
  switch (task.matrix.codec.values) {
    case ValueCode::kBits16:
      if (task.matrix.dtype == DType::kBFloat16) return multiply_coded<Isa, ExactCode<Isa, DType::kBFloat16>>(task);
      return multiply_coded<Isa, ExactCode<Isa, DType::kFloat16>>(task);
    case ValueCode::kBits12:
      if (task.matrix.codes_zeros) return multiply_panels<Isa, PlanesSource<Isa, true>>(task);
      return multiply_panels<Isa, PlanesSource<Isa, false>>(task);
    case ValueCode::kInt8:
      return multiply_coded<Isa, LevelCode<Isa>>(task);
    case ValueCode::kInt4:
      return multiply_task<Isa>(task, multiply_int4<Isa>);
    case ValueCode::kFp4:
      return multiply_panels<Isa, GroupedBlocks<Isa, Fp4Source<Isa>>>(task);
    case ValueCode::kFp8:
      return multiply_panels<Isa, GroupedBlocks<Isa, GroupSource<Isa, format::LevelType::kFp8>>>(task);
    case ValueCode::kGroupedInt8:
      return multiply_panels<Isa, GroupedBlocks<Isa, GroupSource<Isa, format::LevelType::kInt8>>>(task);
  }
}

}  // namespace halfweight::cpu
