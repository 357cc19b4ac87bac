// Decodes three-layer and 2:4 tiles (format/three_layer.h) for the dense kernels.
#pragma once

#include <array>
#include <cstdint>

#include "backend/cpu/layout.h"
#include "format/tile.h"

namespace halfweight::cpu {

/// One panel's half of a tile, in the dense layout.
using PanelBlock = std::array<Half, format::kTileColumns * kPanelRows>;

/// Decodes a panel's columns in one tile, from `first_column` on.
void expand_slots(const MatrixView& matrix, std::int64_t panel, std::int64_t first_column, PanelBlock& block);

}  // namespace halfweight::cpu
