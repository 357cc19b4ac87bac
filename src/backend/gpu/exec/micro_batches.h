// Divides a step into two that do half of its work each. It needs no GPU.
#pragma once

#include <array>
#include <vector>

#include "backend/backend.h"

namespace halfweight::gpu {

/// Where one of a step's samples went.
struct SamplePlace {
  int batch = 0;
  int index = 0;
};

struct MicroBatches {
  /// They have only segments, tokens and samples. The samples still refer to the whole step's masks.
  std::array<Step, 2> steps;
  /// One for each sample of the whole step.
  std::vector<SamplePlace> places;
  /// Whether a prompt begins in the first micro-batch and goes on in the second, which then reads the first one's keys.
  bool share_prompt = false;

  /// Whether a back end with these limits could run each of the two.
  [[nodiscard]] bool fit(const BackendOptions& limits) const;
};

/// The two get about the same number of tokens, and of cached tokens to decode over. The step must not verify drafts.
MicroBatches split_step(const Step& step);

}  // namespace halfweight::gpu
