#include "backend/gpu/runtime/graph.h"

namespace halfweight::gpu {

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
  check(cudaGraphInstantiate(&executable, graph.get(), 0), "building a graph");
  executable_.reset(executable);
}

void Graph::launch(cudaStream_t stream) const { check(cudaGraphLaunch(executable_.get(), stream), "starting a graph"); }

}  // namespace halfweight::gpu
