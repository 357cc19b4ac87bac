#include "backend/gpu/layer/capture.h"

#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>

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
