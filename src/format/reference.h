// Packing and unpacking on the host: the reference for the GPU's packer and decoders.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/half.h"
#include "format/packing.h"

namespace halfweight::format {

std::vector<RowSummary> summarize_rows(std::span<const Half> weights, int columns);
std::vector<StripCounts> count_strips(const Source& source);

struct HostMatrix {
  int rows = 0;
  int columns = 0;
  DType dtype = DType::kBFloat16;
  Packing packing;
  std::vector<std::uint8_t> tiles;
};

/// Only the quantized codecs depend on `dtype`.
HostMatrix pack(std::span<const Half> weights, int columns, Codec codec, DType dtype = DType::kBFloat16);
/// Row-major; -0.0 comes back as 0.0, and a quantized weight is rounded to its type.
std::vector<Half> unpack(const HostMatrix& matrix);

}  // namespace halfweight::format
