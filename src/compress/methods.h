// The one interface behind which the methods prune or quantize a block.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "compress/inputs.h"
#include "compress/selection.h"

namespace halfweight {

struct BlockResult {
  std::int64_t zeros = 0;
  /// The Hessians that needed more than their usual damping.
  int overdamped = 0;
  /// How many calibration tokens each of the block's experts got.
  std::vector<std::int64_t> expert_tokens;
};

/// Changes the job's weights.
using Method = std::function<BlockResult(const BlockJob& job)>;

Method pruning_method(PruneMethod method, Sparsity sparsity);
/// Its calibration must follow the source, if any block has a `drift_corrector`.
Method gptq_method(const format::Quantization& quantization);

}  // namespace halfweight
