#pragma once

#include <vector>

#include "base/interface.h"
#include "halfweight/options.h"

namespace halfweight {

/// A matrix's input for some tokens, where and as the back end holds it.
struct TapInput {
  /// On the CPU, floats in the blocks of `cpu::Multiplier`. On the GPU, [token][pitch] of `dtype`.
  const void* values = nullptr;
  int tokens = 0;
  DType dtype = DType::kBFloat16;
  /// On the GPU, the CUDA stream on which to read them.
  void* stream = nullptr;
};

/// Sums what a matrix sees during calibration, on the device whose `pruning::Workbench` made it.
class Tap : public Interface {
 public:
  virtual void add(const TapInput& input) = 0;
  /// The sum of squares of each input channel, over the calls of `run_block` that have returned.
  [[nodiscard]] virtual std::vector<double> squares() const = 0;
};

}  // namespace halfweight
