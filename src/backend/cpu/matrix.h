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

/// The same for `rows` rows of a quantized matrix.
using LevelReader = std::function<void(std::int64_t first_row, std::int64_t rows, format::QuantizedRows& out)>;

RowReader reader_of(const PlannedMatrix& planned, const TensorSource& tensors, DType dtype);

/// The non-zeros of a matrix, judged from a few rows spread over it.
std::int64_t estimate_nonzeros(std::int64_t rows, std::int64_t columns, const RowReader& read);

/// Throws unless `bytes` of weights fit in the free memory.
void require_weight_memory(std::int64_t bytes);

/// A packed matrix. Its constructors read and pack a slice at a time, on all threads.
class Matrix {
 public:
  /// Takes the codec that `choose_codec` gives.
  Matrix(std::int64_t rows, std::int64_t columns, DType dtype, Storage storage, const RowReader& read);
  /// Keeps the levels, scales and zero points as they are. `format` matters only for int8 with row scales.
  Matrix(std::int64_t rows, std::int64_t columns, DType dtype, Format format, const format::Quantization& quantization,
         const LevelReader& read);

  [[nodiscard]] const MatrixView& view() const { return view_; }
  [[nodiscard]] std::int64_t bytes() const;
  /// With three-layer tiles, the number of weights that fit in no slot and are stored apart.
  [[nodiscard]] std::int64_t outliers() const { return outliers_; }
  /// The length of `view().values`.
  [[nodiscard]] std::int64_t value_count() const { return value_count_; }
  /// Unpacks one row, for an embedding.
  void read_row(std::int64_t row, float* out) const;

 private:
  void choose_and_pack(const RowReader& read, Storage storage);
  void pack(const RowReader& read, Codec codec);
  void pack_panels(const RowReader& read);
  void pack_tiles(const RowReader& read);
  void pack_groups(const format::Quantization& quantization, const LevelReader& read);

  /// Whether the reader gives int8 levels in place of weights, and fills `scales_` itself.
  bool reads_levels_ = false;
  std::int64_t nonzeros_ = 0;
  std::int64_t outliers_ = 0;
  std::int64_t value_count_ = 0;
  Buffer<Half> values_;
  Buffer<std::uint32_t> masks_;
  std::vector<std::int64_t> offsets_;
  std::vector<float> scales_;
  std::vector<std::int32_t> column_order_;
  MatrixView view_;
};

/// About how many bytes `load_matrix` gives a matrix that has this many non-zeros.
std::int64_t packed_bytes(const PlannedMatrix& planned, std::int64_t nonzeros, DType dtype);

/// Packs one of a plan's matrices.
Matrix load_matrix(const PlannedMatrix& planned, const TensorSource& tensors, DType dtype);

}  // namespace halfweight::cpu
