#include "backend/gpu/runtime/cuda.h"

#include "base/text.h"

namespace halfweight::gpu {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Later calls would report it again.
  if (status == cudaErrorMemoryAllocation) {
    throw OutOfMemory(text("the GPU ran out of memory while ", action, "; free some, or use --device cpu"));
  }
#ifndef HALFWEIGHT_HIP
  // A trap arrives as either of these, by GPU and driver. The kernels' only traps are in kernels/sync/deadline.cuh.
  if (status == cudaErrorLaunchFailure || status == cudaErrorIllegalInstruction) {
    throw Error(text("the GPU failed while ", action,
                     ": a kernel waited too long for data and stopped itself, or else the device faulted (",
                     cudaGetErrorString(status), "); restart the process, which CUDA requires"));
  }
#endif
  throw Error(text("the GPU failed while ", action, ": ", cudaGetErrorString(status)));
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return Event(event);
}

void synchronize(cudaStream_t stream) { check(cudaStreamSynchronize(stream), "running kernels"); }

DeviceBuffer<float> make_mailboxes(std::size_t floats) {
  DeviceBuffer<float> boxes(floats);
  if (floats > 0) check(cudaMemsetAsync(boxes.data(), 0xFF, boxes.bytes(), cudaStreamPerThread), "clearing memory");
  synchronize(cudaStreamPerThread);
  return boxes;
}

void* PinnedMemory::allocate(std::size_t bytes) {
  void* data = nullptr;
  if (cudaMallocHost(&data, bytes) == cudaSuccess) return data;
  throw OutOfMemory(text("cannot pin ", size_text(static_cast<std::int64_t>(bytes)), " of host memory for the GPU (",
                         cudaGetErrorString(cudaGetLastError()), "); free some host memory"));
}

}  // namespace halfweight::gpu
