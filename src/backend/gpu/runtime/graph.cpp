#include "backend/gpu/runtime/graph.h"

#include <bit>
#include <cstdlib>
#include <mutex>
#include <thread>

#ifndef HALFWEIGHT_HIP
#include "backend/gpu/runtime/nvidia/driver_api.h"
#endif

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

Recording::Recording(cudaStream_t stream, const std::function<void()>& enqueue) {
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
  graph_.reset(recorded);
  if (failure) std::rethrow_exception(failure);
  check(status, "capturing a graph");
}

Recording::Outline Recording::outline() const {
  std::size_t count = 0;
  check(cudaGraphGetNodes(get(), nullptr, &count), "capturing a graph");
  Outline outline(count);
#ifndef HALFWEIGHT_HIP
  // The runtime's own function knows only the kernels that it loaded, and so not those of cuBLASLt.
  static const auto get_parameters = HALFWEIGHT_DRIVER(cuGraphKernelNodeGetParams);
  std::vector<cudaGraphNode_t> nodes(count);
  if (count > 0) check(cudaGraphGetNodes(get(), nodes.data(), &count), "capturing a graph");
  for (std::size_t i = 0; i < count; ++i) {
    cudaGraphNodeType type{};
    check(cudaGraphNodeGetType(nodes[i], &type), "capturing a graph");
    if (type != cudaGraphNodeTypeKernel) continue;
    cudaLaunchAttributeValue value{};
    check(cudaGraphKernelNodeGetAttribute(nodes[i], cudaLaunchAttributeClusterDimension, &value), "capturing a graph");
    CUDA_KERNEL_NODE_PARAMS parameters{};
    check(static_cast<cudaError_t>(get_parameters(nodes[i], &parameters)), "capturing a graph");
    outline[i] = {std::bit_cast<std::uintptr_t>(parameters.func), value.clusterDim.x, value.clusterDim.y,
                  value.clusterDim.z};
  }
#endif
  return outline;
}

Graph::Graph(const Recording& recording) {
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, recording.get(), cudaGraphInstantiateFlagUseNodePriority),
        "building a graph");
  executable_.reset(executable);
}

void Graph::update(const Recording& recording) {
#ifndef HALFWEIGHT_HIP
  cudaGraphExecUpdateResultInfo result{};
  if (cudaGraphExecUpdate(executable_.get(), recording.get(), &result) == cudaSuccess) return;
  cudaGetLastError();
#endif
  *this = Graph(recording);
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
