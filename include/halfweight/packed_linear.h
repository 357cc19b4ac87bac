// One packed matrix outside a model, for use inside another framework.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "halfweight/options.h"

namespace halfweight {

class LinearLayer;

/// A linear layer as its caller holds it.
struct DenseLinear {
  /// `kCpu`, or `kCuda` for the first visible GPU.
  Device device = Device::kCpu;
  DType dtype = DType::kBFloat16;
  /// Outputs and inputs, each up to `PackedLinear::kMaxFeatures`.
  int rows = 0;
  int columns = 0;
  /// On the device: finite values, row-major, with no padding.
  const void* weights = nullptr;
  /// On the host: a value for each row, or none.
  std::span<const float> bias;
};

/// out = x W^T + bias, summed in fp32. A layer never changes, its copies share it, and any thread may use it.
///
/// Arrays lie on the layer's device and have its type. They start at a multiple of `kAlignment` bytes, and so does each
/// of their rows: a row of n values takes `pitch(n)`. Pad inputs with zeros; the padding of outputs is arbitrary.
///
/// `stream` is a `cudaStream_t`, which the CPU ignores. On the GPU, `multiply` and `unpack` only queue their work, and
/// can be captured in a graph, which then keeps the layer alive.
class PackedLinear {
 public:
  static constexpr int kAlignment = 16;
  static constexpr int kMaxFeatures = 1 << 20;

  [[nodiscard]] static int pitch(int values);

  /// Reads `dense` after the work that is queued on `stream`, and needs it no longer once it returns.
  explicit PackedLinear(const DenseLinear& dense, Format format = Format::kAuto, void* stream = nullptr);
  PackedLinear(const DenseLinear& dense, Format format, Values values, void* stream = nullptr);

  /// The layout that the format led to, such as "bitmap12".
  [[nodiscard]] std::string_view layout() const;
  /// Of the packed weights.
  [[nodiscard]] std::int64_t bytes() const;

  /// `x` and `out` have a row for each token.
  void multiply(const void* x, std::int64_t tokens, void* out, void* stream = nullptr) const;
  /// Writes the weights bit for bit, except that -0.0 may become 0.0. Those of `Values::kInt8` are the quantized ones,
  /// rounded to the layer's type.
  void unpack(void* out, void* stream = nullptr) const;

 private:
  std::shared_ptr<const LinearLayer> layer_;
};

}  // namespace halfweight
