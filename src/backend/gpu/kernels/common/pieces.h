#pragma once

#include "base/half.h"

namespace halfweight::gpu {

/// A piece is the 16 bytes of a thread's widest access. It holds this many 16-bit values.
inline constexpr int kPieceValues = 16 / sizeof(Half);

}  // namespace halfweight::gpu
