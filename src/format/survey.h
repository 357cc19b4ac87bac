#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "base/half.h"
#include "base/storage.h"
#include "format/quantized.h"

namespace halfweight::format {

/// The codec and the size that a matrix would have on the GPU.
struct Survey {
  std::string_view codec;
  std::int64_t nonzeros = 0;
  /// Weights that the 12-bit code cannot hold, or that find no slot.
  std::int64_t outliers = 0;
  /// With slots: the weights in those of other groups, and the dummies between their moves.
  bool has_slots = false;
  std::int64_t moves = 0;
  std::int64_t dummies = 0;
  /// Tiles, their index and the row scales.
  std::int64_t bytes = 0;
};

/// Counts -0.0 as a zero.
std::int64_t count_nonzeros(std::span<const Half> values);

/// Works on the host, on all threads. `weights` is row-major.
Survey survey(std::span<const Half> weights, int rows, int columns, DType dtype, Storage storage);
Survey survey(const Quantization& quantization, const QuantizedRows& rows, int columns, DType dtype, Format format);

}  // namespace halfweight::format
