#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backend/pruning.h"
#include "base/memory.h"
#include "model/model.h"

namespace halfweight {

using Windows = std::vector<std::vector<Token>>;
/// Called now and then during long work. It may throw to cancel that work.
using Tick = std::function<void()>;

/// Refuses more calibration tokens than the limit or, for the CPU, than the free memory can hold.
void check_calibration_size(std::int64_t tokens, const Model& model, Device device);

/// The residual stream of every calibration token, on its way through the model one block at a time. It stays in the
/// device's memory if there is room.
class Calibration {
 public:
  /// Embeds the windows' tokens. `device` is not `kAuto`.
  Calibration(const Model& model, const Windows& windows, Device device, const Progress& progress);

  [[nodiscard]] int windows() const { return windows_; }
  [[nodiscard]] std::int64_t tokens() const { return std::ssize(residual_) / hidden_size_; }
  /// The number of batches in a pass over all tokens. A pass calls its `tick` after each.
  [[nodiscard]] std::int64_t batches() const { return std::ssize(batches_); }

  /// It makes the taps, which must not outlive this object.
  [[nodiscard]] pruning::Workbench& workbench() const { return *workbench_; }
  /// Shows the input of each of the block's matrices to its tap, and keeps the residual.
  void observe(const Plan& block, const TensorSource& tensors, std::span<Tap* const> taps, const Tick& tick);
  /// Replaces the residual with the block's output.
  void advance(const Plan& block, const TensorSource& tensors, const Tick& tick);

 private:
  void plan_batches(const Windows& windows);
  void run(Plan part, const TensorSource& tensors, std::span<Tap* const> taps, const Tick& tick);

  Device device_;
  std::unique_ptr<pruning::Workbench> workbench_;
  std::int64_t hidden_size_;
  int windows_ = 0;
  BackendOptions options_;
  std::vector<int> pages_;
  std::vector<Step> batches_;
  Buffer<float> host_residual_;
  std::span<float> residual_;
};

}  // namespace halfweight
