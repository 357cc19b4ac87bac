// CUDA graphs: our own, and those that another framework captures around our kernels.
#pragma once

#include <functional>
#include <optional>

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

/// While it lives, this thread may allocate, free and wait on streams that are not being captured. Without it, such a
/// call ruins a capture in CUDA's default mode, whichever thread began it.
class RelaxedScope : Immovable {
 public:
  RelaxedScope() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedScope() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct Capture {
  /// No other capture in the process has this id.
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;

  /// The capture that the stream is part of, or nothing if the stream runs its work.
  static std::optional<Capture> of(cudaStream_t stream);

  /// Holds `object` until the graph and its executables are destroyed and their launches have ended. It is then
  /// dropped on a thread of its own.
  void keep(std::shared_ptr<void> object) const;
};

}  // namespace halfweight::gpu
