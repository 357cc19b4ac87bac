#pragma once

#include <functional>

#include "backend/gpu/runtime/cuda.h"

namespace halfweight::gpu {

/// Records `call(0)` to `call(calls - 1)` as one graph, and returns the median microseconds a call over its replays.
double time_calls(int calls, cudaStream_t stream, const std::function<void(int)>& call);

}  // namespace halfweight::gpu
