// Decides how a step's launches reach the GPU. All ways run the same kernels with the same arguments.
#pragma once

#include <algorithm>
#include <deque>
#include <map>

#include "backend/gpu/kernels/common/step_tables.h"
#include "backend/gpu/runtime/graph.h"

namespace halfweight::gpu {

/// Holds up to `Capacity` graphs, and beyond that drops the one that was used longest ago.
template <typename Key, std::size_t Capacity>
class GraphCache {
 public:
  /// Null if there is none.
  Graph* find(const Key& key) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    found->second.last_use = ++uses_;
    return &found->second.graph;
  }

  Graph& add(const Key& key, const Recording& recording) {
    if (entries_.size() == Capacity) {
      entries_.erase(std::ranges::min_element(entries_, {}, [](const auto& entry) { return entry.second.last_use; }));
    }
    return entries_.emplace(key, Entry{Graph(recording), ++uses_}).first->second.graph;
  }

 private:
  struct Entry {
    Graph graph;
    std::int64_t last_use = 0;
  };

  std::map<Key, Entry> entries_;
  std::int64_t uses_ = 0;
};

/// The graphs of the steps that share one set of tables. Each such step must have ended before the next is launched.
///
/// Kernels follow each other faster in a graph, and replaying one costs the host almost nothing. But the GPU gets no
/// work while a graph is being captured, and padding prompts to a few sizes would cost more than graphs save.
class StepGraphs {
 public:
  using Enqueue = std::function<void()>;

  enum class Way : std::uint8_t {
    /// The graph that is kept for the step's shape.
    kKeptGraph,
    /// A graph that was captured for this step alone.
    kFreshGraph,
    /// Kernel by kernel.
    kSeparate,
  };

  /// The graph of a model with 32 layers takes about 1 MB of the GPU's memory.
  static constexpr std::size_t kMostKept = 96;
  static constexpr std::size_t kMostFresh = 32;
  /// Building a graph takes the host about as long as launching its kernels this many times.
  static constexpr int kStepsBeforeKeeping = 3;

  /// For padded shapes, which are sure to recur: their graphs are kept from the first step on.
  void replay(const StepShape& shape, cudaStream_t stream, const Enqueue& enqueue);
  /// For any other shape. The GPU is expected to stay busy with earlier work for `spare_seconds`, and the step is
  /// captured only if that hides it. A shape that recurs gets a kept graph, after its step has been launched.
  Way launch(const StepShape& shape, double spare_seconds, cudaStream_t stream, const Enqueue& enqueue);

 private:
  const Graph& capture_fresh(cudaStream_t stream, const Enqueue& enqueue);
  /// Notes a step that found no kept graph, and returns whether its shape now deserves one.
  bool recurs(const StepShape& shape);

  GraphCache<StepShape, kMostKept> kept_;
  /// Updating one of these for a step is much faster than building a graph.
  GraphCache<Recording::Outline, kMostFresh> fresh_;
  /// About how long `capture_fresh` takes on this host.
  double capture_seconds_ = 1e-3;
  /// The latest shapes that found no kept graph, oldest first.
  std::deque<StepShape> missed_;
};

}  // namespace halfweight::gpu
