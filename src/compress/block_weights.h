#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/checkpoint_writer.h"
#include "format/quantized.h"
#include "model/plan.h"

namespace halfweight {

/// A checkpoint matrix in memory, in its stored type, so that a weight which does not change keeps its bits. It is a
/// whole tensor, or one expert's gate, up or down matrix from a tensor of fused experts.
struct StoredMatrix {
  /// Has the tensor's name and type. The shape is this matrix's, as [outputs, inputs].
  TensorInfo info;
  std::vector<std::byte> bytes;
  /// The matrix of the block's plan that it is part of, and its expert there.
  MatrixId id = 0;
  int expert = 0;
  /// Where it lies in the tensor.
  MatrixPart place;
  /// Empty unless it has been quantized. Then `bytes` holds the values that these levels stand for.
  format::QuantizedRows quantized;

  [[nodiscard]] std::int64_t rows() const { return info.shape[0]; }
  [[nodiscard]] std::int64_t columns() const { return info.shape[1]; }
  [[nodiscard]] std::int64_t row_bytes() const { return columns() * info.type.bytes; }
  [[nodiscard]] std::span<std::byte> row(std::int64_t index) {
    return std::span(bytes).subspan(index * row_bytes(), row_bytes());
  }
};

/// The tensors of one block. Its compressible matrices are held in memory and change; the rest is read from the
/// checkpoint. Fused experts are taken apart, so that no method depends on how a checkpoint lays them out.
class BlockWeights : public TensorSource {
 public:
  BlockWeights(Plan block, const Checkpoint& checkpoint);

  /// The block's plan, with the names under which this source has its tensors.
  [[nodiscard]] const Plan& plan() const { return plan_; }
  /// In the order of the plan's matrices, and of their parts.
  [[nodiscard]] std::span<StoredMatrix> matrices() { return matrices_; }
  /// Those that are part of one matrix of the plan and of one of its experts, and so share an input.
  [[nodiscard]] std::span<StoredMatrix> matrices(MatrixId id, int expert);
  /// Writes the matrices as plain tensors, in the checkpoint's layout.
  void write(CheckpointWriter& writer) const;

  [[nodiscard]] const TensorInfo& info(const std::string& name) const override;
  void read_rows(const std::string& name, std::int64_t first_row, DType dtype, std::span<Half> out) const override;
  [[nodiscard]] std::vector<float> read_vector(const std::string& name) const override;

 private:
  void list_parts(MatrixId id);

  const Checkpoint* checkpoint_;
  Plan plan_;
  std::vector<StoredMatrix> matrices_;
  /// These two go by the names in `plan_`. The biases are only those of fused experts.
  std::map<std::string, std::size_t> indexes_;
  std::map<std::string, std::vector<float>> biases_;
};

}  // namespace halfweight
