// The one interface behind which the methods prune a block.
#pragma once

#include <cstdint>

#include "prune/block_weights.h"
#include "prune/calibration.h"
#include "prune/selection.h"

namespace halfweight {

struct BlockJob {
  const Plan* plan = nullptr;
  BlockWeights* weights = nullptr;
  /// Holds the block's input. It is null for magnitude pruning.
  Calibration* calibration = nullptr;
  Sparsity sparsity;
  /// Called after each batch of the calibration.
  Tick step;
  /// Called now and then during other long work. Both may throw to cancel.
  Tick poll;
};

struct BlockResult {
  std::int64_t zeros = 0;
  /// The Hessians that needed more than their usual damping.
  int overdamped = 0;
};

/// Changes the job's weights. As in the papers, all matrices are scored on the unchanged block's activations.
using Method = BlockResult (*)(const BlockJob& job);

Method method_of(PruneMethod method);

}  // namespace halfweight
