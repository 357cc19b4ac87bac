// Chooses the sizes of a step, the context and the KV cache. The options must have passed `check_options`, and their
// device must not be `kAuto`.
#pragma once

#include <cstdint>

#include "backend/devices.h"
#include "engine/cache_policy.h"
#include "halfweight/options.h"

namespace halfweight {

/// Refuses a context that the model, or a cache of the size asked for, cannot hold.
void check_context(const EngineOptions& options, int model_positions, const CachePolicy& policy = {});

/// The most tokens in one step.
int step_tokens(const EngineOptions& options);

/// Fills in the sizes that keep a server's waits short, where the options leave them open. `device` replaces theirs,
/// which may be `kAuto`.
EngineOptions for_serving(EngineOptions options, Device device);

/// Fills in larger sizes than the device's defaults, where the options leave them open and the GPU has room for them.
EngineOptions for_throughput(const EngineOptions& options, std::int64_t gpu_memory);

/// Returns the limits to load a model with. It calls `check_context`.
BackendOptions backend_options(const EngineOptions& options, int model_positions, int vocab_size, int token_count,
                               const CachePolicy& policy = {});

/// Returns the number of pages for the KV cache, once the weights are loaded. It refuses a cache or a context that was
/// asked for and does not fit. The caller caps the context to these pages.
int cache_pages(const EngineOptions& options, const BackendOptions& bounds, std::int64_t page_bytes,
                std::int64_t free_bytes, const CachePolicy& policy = {});

}  // namespace halfweight
