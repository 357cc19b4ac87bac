#include "backend/gpu/exec/step_graphs.h"

#include <algorithm>

#include "base/clock.h"

namespace halfweight::gpu {
namespace {

constexpr std::size_t kRememberedMisses = 16;
/// Both the spare time and the time for a capture are estimates, so the first must be this many times the second.
constexpr double kCaptureMargin = 1.5;

}  // namespace

void StepGraphs::replay(const StepShape& shape, cudaStream_t stream, const Enqueue& enqueue) {
  const Graph* const graph = kept_.find(shape);
  (graph != nullptr ? *graph : kept_.add(shape, Recording(stream, enqueue))).launch(stream);
}

StepGraphs::Way StepGraphs::launch(const StepShape& shape, double spare_seconds, cudaStream_t stream,
                                   const Enqueue& enqueue) {
  if (const Graph* const graph = kept_.find(shape)) {
    graph->launch(stream);
    return Way::kKeptGraph;
  }
  const bool has_time = spare_seconds > kCaptureMargin * capture_seconds_;
  has_time ? capture_fresh(stream, enqueue).launch(stream) : enqueue();
  if (recurs(shape)) kept_.add(shape, Recording(stream, enqueue));
  return has_time ? Way::kFreshGraph : Way::kSeparate;
}

const Graph& StepGraphs::capture_fresh(cudaStream_t stream, const Enqueue& enqueue) {
  const auto start = Clock::now();
  const Recording recording(stream, enqueue);
  const Recording::Outline outline = recording.outline();
  Graph* const graph = fresh_.find(outline);
  if (graph == nullptr) return fresh_.add(outline, recording);
  graph->update(recording);
  // One slow capture, such as one that loads a kernel, must not rule out all later ones.
  capture_seconds_ = std::min(seconds_since(start), 1.25 * capture_seconds_);
  return *graph;
}

bool StepGraphs::recurs(const StepShape& shape) {
  if (missed_.size() == kRememberedMisses) missed_.pop_front();
  missed_.push_back(shape);
  return std::ranges::count(missed_, shape) >= kStepsBeforeKeeping;
}

}  // namespace halfweight::gpu
