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

/// Describes [plane][row][pitch] values for bulk copies of boxes of `box_rows` x `box_columns`. A box is
/// `kBoxColumns` wide or half of that, and is swizzled in shared memory over its whole width.
CUtensorMap map_boxes(const Half* values, const Extent& extent, int pitch, int box_rows, int box_columns = kBoxColumns);

}  // namespace halfweight::gpu
