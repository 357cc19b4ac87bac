// Reads the scales, zero points, 8-bit levels and FP4 levels of backend/cpu/groups.h.
#pragma once

#include "backend/cpu/kernels/tile.h"

namespace halfweight::cpu {

/// The scales and zero points of one group of a panel, as fp32.
template <typename Isa>
class GroupFloats {
 public:
  GroupFloats() = default;
  /// Starts at the first group. `zero_point` is that of a matrix which stores none.
  GroupFloats(const MatrixView& matrix, std::int64_t panel, float zero_point) : groups_(matrix, panel) {
    for (auto& vector : zero_points_) vector = Isa::broadcast(zero_point);
    widen();
  }

  /// Moves to the group of a column, which is the current group or the next.
  void advance_to(std::int64_t column) {
    if (groups_.advance_to(column)) widen();
  }
  [[nodiscard]] typename Isa::Floats scales(std::int64_t vector) const { return scales_[vector]; }
  [[nodiscard]] typename Isa::Floats zero_points(std::int64_t vector) const { return zero_points_[vector]; }

 private:
  [[gnu::always_inline]] void widen() {
#pragma GCC unroll 8
    for (std::int64_t v = 0; v < kPanelVectors<Isa>; ++v) {
      scales_[v] = widen_scales(v * Isa::kLanes);
      if (groups_.zero_points() != nullptr)
        zero_points_[v] = Isa::widen_levels(groups_.zero_points() + (v * Isa::kLanes));
    }
  }

  [[nodiscard, gnu::always_inline]] typename Isa::Floats widen_scales(std::int64_t row) const {
    switch (groups_.scale_type()) {
      case DType::kBFloat16:
        return Isa::template widen<DType::kBFloat16>(groups_.scales() + row);
      case DType::kFloat16:
        return Isa::template widen<DType::kFloat16>(groups_.scales() + row);
      case DType::kAuto:
        break;
    }
    return load<Isa>(reinterpret_cast<const float*>(groups_.scales()) + row);
  }

  PanelGroups groups_;
  typename Isa::Floats scales_[kPanelVectors<Isa>] = {};
  typename Isa::Floats zero_points_[kPanelVectors<Isa>] = {};
};

/// A source (tile.h) that dequantizes FP8 or int8 levels within one group.
template <typename Isa, format::LevelType kType>
struct GroupSource {
  static constexpr std::int64_t kColumnBytes = kPanelRows;
  const std::int8_t* levels = nullptr;
  const GroupFloats<Isa>* group = nullptr;
  std::int64_t depth = 0;

  void begin(std::int64_t column) {
    if (column % 2 == 0) prefetch(levels);
  }
  typename Isa::Floats load(int vector) {
    levels += Isa::kLanes;
    if constexpr (kType == format::LevelType::kFp8) {
      return Isa::widen_fp8(levels - Isa::kLanes) * (group->scales(vector) / kWidenedFp8);
    } else {
      return (Isa::widen_levels(levels - Isa::kLanes) - group->zero_points(vector)) * group->scales(vector);
    }
  }
  [[nodiscard]] Upcoming upcoming() const { return {levels, depth * kPanelRows}; }
};

/// The same for FP4 levels.
template <typename Isa>
struct Fp4Source {
  static constexpr std::int64_t kColumnBytes = kPanelRows / 2;
  const std::int8_t* levels = nullptr;
  const GroupFloats<Isa>* group = nullptr;
  std::int64_t depth = 0;
  const std::int8_t* words = nullptr;
  std::uint32_t shift = 0;

  void begin(std::uint64_t column) {
    if (column % 4 == 0) prefetch(levels + (column * kColumnBytes));
    words = levels + (column / kWordColumns * kWordColumns * kColumnBytes);
    shift = (8 * (column % 4)) + (column & 4U);
  }
  typename Isa::Floats load(int vector) {
    typename Isa::Bits codes;
    std::memcpy(&codes, words + (vector * sizeof codes), sizeof codes);
    return Isa::widen_fp4(codes >> shift) * group->scales(vector);
  }
  [[nodiscard]] Upcoming upcoming() const { return {levels + (depth * kColumnBytes), depth * kColumnBytes}; }
};

/// A panel of the levels that one of those sources reads. Its blocks are multiplied in parts that end where groups do.
template <typename Isa, typename Source>
struct GroupedBlocks {
  const std::int8_t* levels = nullptr;
  GroupFloats<Isa> group;
  std::int64_t column = 0;
  std::int64_t part_columns = 0;

  void open(const MatrixView& matrix, std::int64_t panel) {
    *this = {.levels = matrix.panel_values<std::int8_t>(panel),
             .group = {matrix, panel, 0},
             .part_columns = matrix.groups.columns_within_group(kDepth)};
  }
};

template <typename Isa, typename Source>
void multiply_block(GroupedBlocks<Isa, Source>& blocks, const Gemm& gemm) {
  for (Gemm part = gemm; part.x < gemm.x + gemm.depth; part.x += part.depth) {
    part.depth = std::min(blocks.part_columns, gemm.x + gemm.depth - part.x);
    blocks.group.advance_to(blocks.column);
    Source source{
        .levels = blocks.levels + (blocks.column * Source::kColumnBytes), .group = &blocks.group, .depth = part.depth};
    multiply_block<Isa>(source, part);
    blocks.column += part.depth;
  }
}

}  // namespace halfweight::cpu
