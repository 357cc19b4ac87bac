// The interface through which calibration runs a model one block at a time, and observes the input of each matrix.
#pragma once

#include <variant>

#include "backend/backend.h"
#include "model/plan.h"

namespace halfweight {

struct CpuTapInput {
  /// The values, in the blocked layout of `cpu::Multiplier::input`.
  const float* values = nullptr;
  int tokens = 0;
  /// The tap of a matrix of experts gets each expert's inputs in a call of their own, if the expert has any.
  int expert = 0;
};

struct GpuTapInput {
  /// The values on the device, with a padded row for each token.
  const Half* values = nullptr;
  int tokens = 0;
  DType dtype = DType::kBFloat16;
  /// The CUDA stream on which to read them.
  void* stream = nullptr;
  /// For a stack of experts, the rows are sorted by expert. Then this is, on the device, where each expert's rows
  /// start, and where the last one's end.
  const int* first_rows = nullptr;
};

/// A matrix's input for some tokens, as the device holds it.
using TapInput = std::variant<CpuTapInput, GpuTapInput>;

/// Accumulates statistics of a matrix's inputs, on the device whose `pruning::Workbench` made it.
class Tap : public Interface {
 public:
  virtual void add(const TapInput& input) = 0;
  /// The sum of squares of each input channel, over the runs that have returned.
  [[nodiscard]] virtual std::vector<double> squares() const = 0;
};

/// Executes an `embedding_plan`, or one of the `block_plans`.
class CalibrationRunner : public Interface {
 public:
  /// Updates `residual`, the residual stream, which has a row for each token of the step and lies on the host or the
  /// device. If `taps` is not empty, it has one for each matrix of a block, and `residual` is left unchanged.
  virtual void run(const Step& step, std::span<float> residual, std::span<Tap* const> taps) = 0;
};

/// Loads the plan's weights, and allocates a KV cache of `pages` pages. `device` must not be `kAuto`.
std::unique_ptr<CalibrationRunner> make_calibration_runner(Device device, const Plan& plan, const TensorSource& tensors,
                                                           const BackendOptions& options, int pages);

}  // namespace halfweight
