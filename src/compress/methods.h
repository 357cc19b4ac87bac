// The one interface behind which the methods prune or quantize a block.
#pragma once

#include <cstdint>
#include <functional>

#include "compress/block_weights.h"
#include "compress/calibration.h"
#include "compress/selection.h"

namespace halfweight {

struct BlockJob {
  const Plan* plan = nullptr;
  BlockWeights* weights = nullptr;
  /// Holds the block's input. It is null for magnitude pruning.
  Calibration* calibration = nullptr;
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
using Method = std::function<BlockResult(const BlockJob& job)>;

Method pruning_method(PruneMethod method, Sparsity sparsity);
Method gptq_method(const format::Quantization& quantization);

}  // namespace halfweight
