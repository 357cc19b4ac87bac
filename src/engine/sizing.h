// How large a step, the context and the KV cache are. The options have passed `check_options`, and their device is
// resolved.
#pragma once

#include <cstdint>

#include "backend/devices.h"
#include "halfweight/options.h"

namespace halfweight {

/// Refuses a context that the model, or a cache of the size asked for, cannot hold.
void check_context(const EngineOptions& options, int model_positions);

/// The most tokens in one step.
int step_tokens(const EngineOptions& options);

/// The bounds to load a model with. Calls `check_context`.
BackendOptions backend_options(const EngineOptions& options, int model_positions, int vocab_size, int token_count);

/// The pages of the KV cache, once the weights are loaded. Refuses a cache or a context that was asked for and does not
/// fit. The context is `bounds.max_positions`, capped to these pages.
int cache_pages(const EngineOptions& options, const BackendOptions& bounds, std::int64_t page_bytes,
                std::int64_t free_bytes);

}  // namespace halfweight
