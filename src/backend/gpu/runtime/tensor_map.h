#pragma once

#include <cuda.h>

#include "base/half.h"

namespace halfweight::gpu {

/// The width of a box: one swizzled row of a `wgmma` operand.
inline constexpr int kBoxColumns = 64;

struct Extent {
  int columns = 0;
  int rows = 0;
  int planes = 1;
};

/// Describes [plane][row][pitch] values for bulk copies of boxes of `box_rows` x `kBoxColumns`.
CUtensorMap map_boxes(const Half* values, const Extent& extent, int pitch, int box_rows);

}  // namespace halfweight::gpu
