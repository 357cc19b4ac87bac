#pragma once

#include <span>

#include "format/quantized.h"

namespace halfweight {

/// A grid for one group of weights. It has the default zero point, and its scale is a value of `scale_type` other than
/// 0. For FP8, it spans the weights. For int4, it is the one with the least squared error among several: a finer grid
/// that clips the largest weights often rounds the others so much better that it wins. Each weight's squared error is
/// multiplied by its entry of `costs`.
format::LevelGrid search_grid(format::LevelType type, std::span<const float> weights, std::span<const float> costs,
                              DType scale_type);

}  // namespace halfweight
