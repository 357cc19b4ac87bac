// One packed matrix outside a model, for use inside another framework.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "halfweight/options.h"

namespace halfweight {

class LinearLayer;

/// A view of the caller's dense linear layer.
struct DenseLinear {
  /// `kCpu`, or `kCuda` for the GPU that `gpu` names.
  Device device = Device::kCpu;
  DType dtype = DType::kBFloat16;
  /// The numbers of outputs and of inputs, each up to `PackedLinear::kMaxFeatures`.
  int rows = 0;
  int columns = 0;
  /// The weights lie on the device, row-major and without padding. All must be finite.
  const void* weights = nullptr;
  /// The bias lies on the host, and has a value for each row. It may be empty.
  std::span<const float> bias;
  /// With `kCuda`, the GPU's index among the visible ones.
  int gpu = 0;
};

/// Computes out = x W^T + bias, with fp32 sums. A layer never changes, its copies share it, and any thread may use it.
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

  /// Packs `dense` after the work that is queued on `stream`. The caller may free `dense` once this returns.
  explicit PackedLinear(const DenseLinear& dense, Format format = Format::kAuto, void* stream = nullptr);
  PackedLinear(const DenseLinear& dense, Format format, Values values, void* stream = nullptr);
  /// For the library's own use: wraps a layer that a back end has made.
  explicit PackedLinear(std::shared_ptr<const LinearLayer> layer);

  /// The name of the layout that was chosen, such as "bitmap12".
  [[nodiscard]] std::string_view layout() const;
  /// The size of the packed weights.
  [[nodiscard]] std::int64_t bytes() const;

  /// `x` and `out` have a row for each token.
  void multiply(const void* x, std::int64_t tokens, void* out, void* stream = nullptr) const;
  /// Writes the dense weights bit for bit, except that -0.0 may become 0.0. With lossy `Values` it writes the
  /// quantized weights, rounded to the layer's type.
  void unpack(void* out, void* stream = nullptr) const;

 private:
  std::shared_ptr<const LinearLayer> layer_;
};

}  // namespace halfweight
