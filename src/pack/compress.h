// Turns a dense matrix into the parts of `sparse-bitmask`, on all threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "checkpoint/tensor.h"
#include "halfweight/pack.h"

namespace halfweight {

struct ZeroCounts {
  std::int64_t positive = 0;
  std::int64_t negative = 0;
};

struct CompressedMatrix {
  std::vector<std::byte> values;
  std::vector<std::byte> mask;
  std::vector<std::int64_t> row_offsets;
};

/// `dense` holds all of `matrix`, whose type must be bfloat16, float16 or float32. Fused experts count as one
/// tall matrix.
ZeroCounts count_zeros(const TensorInfo& matrix, std::span<const std::byte> dense);
CompressedMatrix compress(const TensorInfo& matrix, std::span<const std::byte> dense, const PackOptions& options);

}  // namespace halfweight
