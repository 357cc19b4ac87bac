#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "backend/cpu/layout.h"
#include "base/memory.h"
#include "model/plan.h"

namespace halfweight::cpu {

/// Fills `out` with whole rows of a matrix, from `first_row` on. Several threads may call it at once.
using RowReader = std::function<void(std::int64_t first_row, std::span<Half> out)>;

RowReader reader_of(const PlannedMatrix& planned, const TensorSource& tensors, DType dtype);

/// The non-zeros of a matrix, judged from a few rows spread over it.
std::int64_t estimate_nonzeros(std::int64_t rows, std::int64_t columns, const RowReader& read);

/// Throws unless `bytes` of weights fit in the free memory.
void require_weight_memory(std::int64_t bytes);

/// A matrix in the codec that `choose_codec` gives it.
class Matrix {
 public:
  /// Reads and packs a slice at a time, on all threads.
  Matrix(std::int64_t rows, std::int64_t columns, DType dtype, Storage storage, const RowReader& read);

  [[nodiscard]] const MatrixView& view() const { return view_; }
  [[nodiscard]] std::int64_t bytes() const;
  /// With three-layer tiles, the number of weights that fit in no slot and are stored apart.
  [[nodiscard]] std::int64_t residuals() const { return residuals_; }
  /// The length of `view().values`.
  [[nodiscard]] std::int64_t value_count() const { return value_count_; }
  /// Unpacks one row, for an embedding.
  void read_row(std::int64_t row, float* out) const;

 private:
  void pack(const RowReader& read, Codec codec);
  void pack_panels(const RowReader& read);
  void pack_tiles(const RowReader& read);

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
