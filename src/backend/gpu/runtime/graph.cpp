#include "backend/gpu/runtime/graph.h"

#include <cstdlib>
#include <mutex>
#include <thread>

namespace halfweight::gpu {
namespace {

using Kept = std::shared_ptr<void>;

/// Locked for good when the process exits, so that no thread frees memory while the CUDA runtime shuts down.
constinit std::mutex exit_gate;

/// CUDA forbids its own calls on the thread that runs this.
void CUDART_CB drop(void* kept) {
  std::thread([kept] {
    const std::scoped_lock lock(exit_gate);
    const RelaxedScope relaxed;
    delete static_cast<Kept*>(kept);
  }).detach();
}

}  // namespace

Graph::Graph(cudaStream_t stream, const std::function<void()>& enqueue) {
  // The capture is relaxed, because a kernel's first launch loads and configures it.
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "capturing a graph");
  std::exception_ptr failure;
  try {
    enqueue();
  } catch (...) {
    failure = std::current_exception();
  }
  cudaGraph_t recorded = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream, &recorded);
  const Owned<cudaGraph_t, cudaGraphDestroy> graph(recorded);
  if (failure) std::rethrow_exception(failure);
  check(status, "capturing a graph");
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph.get(), cudaGraphInstantiateFlagUseNodePriority), "building a graph");
  executable_.reset(executable);
}

void Graph::launch(cudaStream_t stream) const { check(cudaGraphLaunch(executable_.get(), stream), "starting a graph"); }

std::optional<Capture> Capture::of(cudaStream_t stream) {
  Capture capture;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamGetCaptureInfo(stream, &status, &capture.id, &capture.graph), "looking at a stream");
  if (status == cudaStreamCaptureStatusInvalidated) check(cudaErrorStreamCaptureInvalidated, "capturing a graph");
  return status == cudaStreamCaptureStatusActive ? std::optional(capture) : std::nullopt;
}

void Capture::keep(std::shared_ptr<void> object) const {
  [[maybe_unused]] static const int registered = std::atexit([] { exit_gate.lock(); });
  cudaUserObject_t owner = nullptr;
  check(cudaUserObjectCreate(&owner, new Kept(std::move(object)), drop, 1, cudaUserObjectNoDestructorSync),
        "capturing a graph");
  check(cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove), "capturing a graph");
}

}  // namespace halfweight::gpu
