#pragma once

#include <functional>

#include "backend/gpu/runtime/cuda.h"

namespace halfweight::gpu {

/// Kernel launches, captured once and replayed with one call.
class Graph {
 public:
  /// Captures what `enqueue` puts on the stream, without running it.
  Graph(cudaStream_t stream, const std::function<void()>& enqueue);
  void launch(cudaStream_t stream) const;

 private:
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

}  // namespace halfweight::gpu
