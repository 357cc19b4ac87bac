#pragma once

#include <cstdint>
#include <vector>

#include "backend/cpu/layout.h"
#include "backend/cpu/memory.h"
#include "model/plan.h"

namespace halfweight::cpu {

/// The non-zeros of a matrix, judged from a few rows spread over it.
std::int64_t estimate_nonzeros(const Linear& linear, const TensorSource& tensors, DType dtype);

/// Throws unless `bytes` of weights fit in the free memory.
void require_weight_memory(std::int64_t bytes);

/// A matrix in the codec that `choose_codec` gives it.
class Matrix {
 public:
  /// Reads and packs a slice at a time, on all threads.
  Matrix(const Linear& linear, const TensorSource& tensors, DType dtype, Storage storage);

  [[nodiscard]] const MatrixView& view() const { return view_; }
  [[nodiscard]] std::int64_t bytes() const;
  /// The weights that found no slot.
  [[nodiscard]] std::int64_t residuals() const { return residuals_; }
  /// The length of `view().values`.
  [[nodiscard]] std::int64_t value_count() const { return value_count_; }
  /// Unpacks one row, for an embedding.
  void read_row(std::int64_t row, float* out) const;

 private:
  void pack(const Linear& linear, const TensorSource& tensors, Codec codec);
  void pack_panels(const Linear& linear, const TensorSource& tensors);
  void pack_tiles(const Linear& linear, const TensorSource& tensors);

  std::int64_t nonzeros_ = 0;
  std::int64_t residuals_ = 0;
  std::int64_t value_count_ = 0;
  Buffer<Half> values_;
  Buffer<std::uint32_t> masks_;
  std::vector<std::int64_t> offsets_;
  std::vector<float> scales_;
  MatrixView view_;
};

}  // namespace halfweight::cpu
