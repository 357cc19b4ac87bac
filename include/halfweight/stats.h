#pragma once

#include <cstdint>

namespace halfweight {

/// Counts since an engine was loaded. They concern the GPU's kernels, and stay 0 on the CPU.
struct EngineStats {
  /// Computed by decode attention: tokens x heads x layers.
  std::int64_t attention_heads = 0;
  /// Those among them that overflowed the unified softmax, and were computed again with a running maximum.
  std::int64_t softmax_fallbacks = 0;
};

}  // namespace halfweight
