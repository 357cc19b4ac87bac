#pragma once

#include <cstdint>
#include <vector>

#include "backend/profiling.h"
#include "halfweight/engine.h"

namespace halfweight {

/// One batch of requests with random prompts. A request's prompt depends only on its place in the batch, and a longer
/// one continues a shorter one.
struct DecodeRun {
  int batch = 0;
  int prompt_tokens = 0;
  int new_tokens = 0;
  SamplingParams params;
  bool profiled = false;
};

struct DecodeTiming {
  double first_token_seconds = 0;
  int steps = 0;
  double seconds = 0;
  /// The cached tokens that attention read, summed over the timed steps.
  std::int64_t cache_tokens_read = 0;
  /// The phase marks of each timed step, if the run was profiled.
  std::vector<std::vector<PhaseMark>> marks;
};

/// Times a run, which ends when the last request has `new_tokens` or the first fills the context. The engine must be
/// idle, and is left idle, even if a batch that cannot decode together is refused. `backend` must be the engine's.
DecodeTiming time_run(Engine& engine, ProfilingBackend& backend, const DecodeRun& run);

}  // namespace halfweight
