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
/// For each matrix of a block's plan, the sum of squares of each of its input channels.
using Squares = std::vector<std::vector<double>>;
/// One for each matrix of a block's plan. Checkpoint matrices that share an input, like q, k and v, share a Hessian.
using Hessians = std::vector<std::unique_ptr<pruning::Hessian>>;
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

  /// Both measure the inputs of the block's matrices and keep the residual. A Hessian must not outlive this object.
  [[nodiscard]] Squares measure_squares(const Plan& block, const TensorSource& tensors, const Tick& tick);
  [[nodiscard]] Hessians measure_hessians(const Plan& block, const TensorSource& tensors, const Tick& tick);
  /// Replaces the residual with the block's output.
  void advance(const Plan& block, const TensorSource& tensors, const Tick& tick);

 private:
  void plan_batches(const Windows& windows);
  template <typename Kind>
  std::vector<std::unique_ptr<Kind>> measure(std::unique_ptr<Kind> (pruning::Workbench::*make)(int), const Plan& block,
                                             const TensorSource& tensors, const Tick& tick);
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
