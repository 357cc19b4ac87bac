#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "base/half.h"
#include "format/codec.h"
#include "format/int8.h"

namespace halfweight::test {

constexpr format::Codec named(std::string_view codec) { return format::find_codec(codec).value(); }

/// The weights that every back end multiplies for `Values::kInt8`. `weights` is row-major.
inline std::vector<float> quantized(std::span<const Half> weights, std::size_t columns, DType dtype) {
  std::vector<float> result;
  result.reserve(weights.size());
  for (; !weights.empty(); weights = weights.subspan(columns)) {
    const std::span<const Half> row = weights.first(columns);
    const float scale =
        format::int8_scale(format::magnitude_of(std::ranges::max(row, {}, format::magnitude_of)), dtype);
    for (const Half weight : row) result.push_back(format::dequantize(format::quantize(weight, dtype, scale), scale));
  }
  return result;
}

}  // namespace halfweight::test
