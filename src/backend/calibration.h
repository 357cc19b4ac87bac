// What calibration asks of a device: to run a model a part at a time, and to show what each matrix gets as its input.
#pragma once

#include <variant>

#include "backend/backend.h"
#include "model/plan.h"

namespace halfweight {

struct CpuTapInput {
  /// In the blocks of `cpu::Multiplier::input`.
  const float* values = nullptr;
  int tokens = 0;
};

struct GpuTapInput {
  /// [token][pitch], on the device.
  const Half* values = nullptr;
  int tokens = 0;
  DType dtype = DType::kBFloat16;
  /// The CUDA stream on which to read them.
  void* stream = nullptr;
};

/// A matrix's input for some tokens, as the device holds it.
using TapInput = std::variant<CpuTapInput, GpuTapInput>;

/// Sums what a matrix sees during calibration, on the device whose `pruning::Workbench` made it.
class Tap : public Interface {
 public:
  virtual void add(const TapInput& input) = 0;
  /// The sum of squares of each input channel, over the runs that have returned.
  [[nodiscard]] virtual std::vector<double> squares() const = 0;
};

/// Executes an `embedding_plan`, or one of the `block_plans`.
class CalibrationRunner : public Interface {
 public:
  /// Updates `residual`, which has a row for each token of the step, in the host's memory or the device's. If `taps` is
  /// not empty, it has one for each matrix of a block, and the residual is left as it was.
  virtual void run(const Step& step, std::span<float> residual, std::span<Tap* const> taps) = 0;
};

/// Loads the plan's weights, beside a KV cache of `pages`. `device` is resolved.
std::unique_ptr<CalibrationRunner> make_calibration_runner(Device device, const Plan& plan, const TensorSource& tensors,
                                                           const BackendOptions& options, int pages);

}  // namespace halfweight
