#pragma once

#include <cstdint>

namespace halfweight {

/// Counts since an engine was loaded. They concern the GPU's kernels, and stay 0 on the CPU.
struct EngineStats {
  /// The heads that decode attention has computed: tokens x heads x layers.
  std::int64_t attention_heads = 0;
  /// The heads that overflowed the unified softmax, and were computed again with a running maximum.
  std::int64_t softmax_fallbacks = 0;
  /// The steps that ran in the persistent kernel, wholly or in part.
  std::int64_t persistent_steps = 0;
};

/// The present state of the queue and the cache, followed by totals since the engine was loaded.
struct EngineMetrics {
  int waiting = 0;
  int running = 0;
  /// Pages of the KV cache: all, those that running requests hold, and those that only the prefix cache keeps.
  int total_pages = 0;
  int used_pages = 0;
  int cached_pages = 0;

  /// The prompt tokens of the requests that have started, and how many of those were found in the prefix cache.
  std::int64_t prompt_tokens = 0;
  std::int64_t cached_prompt_tokens = 0;
  std::int64_t generated_tokens = 0;
  std::int64_t preemptions = 0;
  std::int64_t steps = 0;
  /// The draft tokens that speculative decoding has checked, and how many of those were right.
  std::int64_t drafted_tokens = 0;
  std::int64_t accepted_tokens = 0;
};

}  // namespace halfweight
