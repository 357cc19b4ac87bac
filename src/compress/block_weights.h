#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "format/quantized.h"
#include "model/plan.h"

namespace halfweight {

/// A checkpoint matrix in memory, in its stored type, so that a weight which does not change keeps its bits.
struct StoredMatrix {
  TensorInfo info;
  std::vector<std::byte> bytes;
  /// The matrix of the block's plan that it is part of.
  MatrixId id = 0;
  /// Empty unless it has been quantized. Then `bytes` holds the values that these levels stand for.
  format::QuantizedRows quantized;

  [[nodiscard]] std::int64_t rows() const { return info.shape[0]; }
  [[nodiscard]] std::int64_t columns() const { return info.shape[1]; }
  [[nodiscard]] std::int64_t row_bytes() const { return columns() * info.type.bytes; }
  [[nodiscard]] std::span<std::byte> row(std::int64_t index) {
    return std::span(bytes).subspan(index * row_bytes(), row_bytes());
  }
};

/// The tensors of one block. Its matrices are held in memory and change; norms and biases are read from the checkpoint.
class BlockWeights : public TensorSource {
 public:
  BlockWeights(const Plan& block, const Checkpoint& checkpoint);

  [[nodiscard]] std::span<StoredMatrix> matrices() { return matrices_; }

  [[nodiscard]] const TensorInfo& info(const std::string& name) const override { return checkpoint_->info(name); }
  void read_rows(const std::string& name, std::int64_t first_row, DType dtype, std::span<Half> out) const override;
  [[nodiscard]] std::vector<float> read_vector(const std::string& name) const override;

 private:
  const Checkpoint* checkpoint_;
  std::vector<StoredMatrix> matrices_;
};

}  // namespace halfweight
