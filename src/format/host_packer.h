// Runs the tile encoder on the host, on all threads.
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
/// The tiles have the columns in stored order.
HostMatrix pack(const Quantization& quantization, const QuantizedRows& rows, int columns, DType dtype,
                CodecChoice choice = Format::kAuto);

bool is_two_four(const QuantizedView& matrix);
/// Plans the packing of a quantized matrix in the host's memory. int8 with row scales takes no single codec as
/// `choice`.
Packing plan_on_host(const Quantization& quantization, const QuantizedView& matrix, DType dtype, CodecChoice choice);

}  // namespace halfweight::format
