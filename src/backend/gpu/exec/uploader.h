#pragma once

#include <array>
#include <cstdint>

#include "backend/gpu/kernels/gemm/packed_matrix.h"
#include "model/plan.h"

namespace halfweight::gpu {

/// The rows of a matrix on the GPU, where each part is padded with zero rows to its pitch, and each expert to whole
/// tiles.
int padded_rows(const PlannedMatrix& planned);

enum class RowOrder : std::uint8_t {
  kStacked,
  /// Gate and up rows alternate as `kGatedRows` describes. The rows must have no padding between them.
  kGated,
};

/// Streams tensors to the GPU through two pinned buffers: all threads fill one while the other is copied.
class Uploader : Immovable {
 public:
  Uploader(const TensorSource& tensors, DType dtype, Stream stream);
  ~Uploader();

  /// Fills `padded_rows(planned)` rows that lie `pitch` values apart, and waits for them to arrive.
  void matrix(const PlannedMatrix& planned, Half* to, int pitch, RowOrder order = RowOrder::kStacked);
  /// Uploads a matrix and packs it, in the codec that its `storage` or its `quantization` calls for.
  PackedMatrix packed(const PlannedMatrix& planned, RowOrder order = RowOrder::kStacked);
  /// Uploads a table as [row][pitch].
  [[nodiscard]] DeviceBuffer<Half> table(const PlannedMatrix& planned);
  /// Uploads a bias with a value for each padded row. The result is empty if the matrix has none.
  [[nodiscard]] DeviceBuffer<float> bias(const PlannedMatrix& planned, RowOrder order = RowOrder::kStacked) const;
  /// Uploads values, padded to their pitch. The result is empty if they are.
  [[nodiscard]] DeviceBuffer<float> vector(std::vector<float> values) const;
  /// The same for a tensor of one dimension. The result is empty if the name is.
  [[nodiscard]] DeviceBuffer<float> vector(const std::string& name) const;

 private:
  struct Staging {
    PinnedBuffer<Half> values;
    Event copied = make_event();
  };

  /// The `padded_rows(planned)` rows of a matrix that has a `quantization`, on the host. They last until the next call.
  const QuantizedRows& quantized(const PlannedMatrix& planned, RowOrder order);

  const TensorSource& tensors_;
  DType dtype_;
  Stream stream_;
  std::array<Staging, 2> staging_;
  std::size_t turn_ = 0;
  /// A quantized matrix as it is read, and with its rows in place. Reusing their memory saves page faults.
  QuantizedRows read_;
  QuantizedRows placed_;
  /// A matrix on the GPU before it is packed. It grows as needed.
  DeviceBuffer<Half> unpacked_;
};

}  // namespace halfweight::gpu
