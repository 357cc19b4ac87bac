// Packs and reads the dense and bitmap panels of layout.h.
#pragma once

#include <cstdint>
#include <span>

#include "backend/cpu/layout.h"

namespace halfweight::cpu {

/// These three pack `kPanelRows` row-major rows into a panel. `masks` is null for a dense layout.
void copy_panel(const Half* rows, std::int64_t columns, Half* values, std::uint32_t* masks);
void quantize_panel(const Half* rows, std::int64_t columns, DType dtype, std::int8_t* levels, std::uint32_t* masks,
                    float* scales);
/// Each value of `rows` has a signed level in its low byte.
void copy_level_panel(const Half* rows, std::int64_t columns, std::int8_t* levels, std::uint32_t* masks);

void read_panel_row(const MatrixView& matrix, std::int64_t row, float* out);

}  // namespace halfweight::cpu
