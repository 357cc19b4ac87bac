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
  /// Embeds the windows' tokens. `device` is not `kAuto`. With `follows_source`, it also holds the residual stream of
  /// the unchanged model.
  Calibration(const Model& model, const Windows& windows, Device device, const Progress& progress,
              bool follows_source = false);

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

  /// Does the same for the unchanged model's residual, if it follows that.
  void advance_source(const Plan& block, const TensorSource& tensors, const Tick& tick);
  /// Takes the input of a matrix for some tokens, and the block's output for them in the unchanged model and in this
  /// one.
  using DriftVisitor = std::function<void(const TapInput&, std::span<const float> source, std::span<const float> own)>;
  /// After `advance_source`. Calls `visit` for each batch, with the input of the block's matrix `id`.
  void observe_drift(const Plan& block, const TensorSource& tensors, MatrixId id, const DriftVisitor& visit,
                     const Tick& tick);

 private:
  void plan_batches(const Windows& windows);
  /// Loads the part. For each batch, `body` gets its runner, the batch, and the index of its first value in a residual.
  using Body = std::function<void(CalibrationRunner&, const Step&, std::size_t first)>;
  void for_each_batch(Plan part, const TensorSource& tensors, const Body& body, const Tick& tick);
  void run(const Plan& part, const TensorSource& tensors, std::span<float> residual, std::span<Tap* const> taps,
           const Tick& tick);
  [[nodiscard]] std::size_t values_of(const Step& batch) const { return batch.tokens.size() * hidden_size_; }

  Device device_;
  std::unique_ptr<pruning::Workbench> workbench_;
  std::int64_t hidden_size_;
  int windows_ = 0;
  BackendOptions options_;
  std::vector<int> pages_;
  std::vector<Step> batches_;
  Buffer<float> host_residual_;
  std::span<float> residual_;
  /// Both are empty unless it follows the source. The second has room for one batch.
  std::span<float> source_residual_;
  std::span<float> block_output_;
};

}  // namespace halfweight
