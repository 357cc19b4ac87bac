// CUDA graphs: our own, and those that another framework captures around our kernels.
#pragma once

#include <array>
#include <functional>
#include <optional>

#include "backend/gpu/runtime/cuda.h"

namespace halfweight::gpu {

/// What `enqueue` puts on a stream, captured without running it.
class Recording {
 public:
  Recording(cudaStream_t stream, const std::function<void()>& enqueue);

  /// What `Graph::update` cannot change: each node's kernel and the dimensions of its clusters.
  using Outline = std::vector<std::array<std::uintptr_t, 4>>;
  [[nodiscard]] Outline outline() const;
  [[nodiscard]] cudaGraph_t get() const { return graph_.get(); }

 private:
  Owned<cudaGraph_t, cudaGraphDestroy> graph_;
};

/// Kernel launches, captured once and replayed with one call.
class Graph {
 public:
  explicit Graph(const Recording& recording);
  Graph(cudaStream_t stream, const std::function<void()>& enqueue) : Graph(Recording(stream, enqueue)) {}

  /// Replaces what it replays, which is quick if only grids and arguments differ. The outline must stay the same: CUDA
  /// 13.0 accepts kernels with other clusters too, but the graph then computes wrong results.
  void update(const Recording& recording);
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
