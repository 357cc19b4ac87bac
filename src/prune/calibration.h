#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "model/model.h"

namespace halfweight {

using Windows = std::vector<std::vector<Token>>;
/// For each operation of a block, the sum of squares of each of its matrix's input channels.
using Taps = std::vector<std::vector<double>>;

/// Refuses more calibration tokens than the limit, or than the free memory can hold.
void check_calibration_size(std::int64_t tokens, const Model& model);

/// The residual stream of every calibration token, on its way through the model one block at a time.
class Calibration {
 public:
  /// Starts at the embedding. `device` is resolved. `tick` is called between pieces of work, and may throw to cancel.
  Calibration(const Model& model, const Windows& windows, Device device, std::function<void()> tick);

  [[nodiscard]] int windows() const { return static_cast<int>(lengths_.size()); }
  [[nodiscard]] std::int64_t tokens() const { return std::ssize(stream_) / hidden_size_; }

  /// What the block's matrices see. The stream stays as it is.
  [[nodiscard]] Taps measure(const Plan& block, const TensorSource& tensors);
  /// Moves the stream past the block.
  void advance(const Plan& block, const TensorSource& tensors);

 private:
  /// Changes the stream only if there are no taps.
  void run(const Plan& block, const TensorSource& tensors, std::span<std::vector<double>> taps);

  Device device_;
  std::function<void()> tick_;
  std::int64_t hidden_size_;
  std::vector<int> lengths_;
  std::vector<float> stream_;
};

}  // namespace halfweight
