// What only the CUDA driver's own API can do. Its functions are looked up at run time, so nothing links to the driver.
#pragma once

#include <cuda.h>

#include <vector>

#include "backend/gpu/runtime/cuda.h"

namespace halfweight::gpu {

/// The driver's function as CUDA `version` defined it, or null if the driver is older. `Function` is its pointer type.
template <typename Function>
Function driver_function(const char* name, unsigned version) {
  void* function = nullptr;
  if (cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault) != cudaSuccess) cudaGetLastError();
  return reinterpret_cast<Function>(function);
}

/// The context in which CUDA's runtime, and so also PyTorch, works on a GPU. It is never released.
CUcontext primary_context(int ordinal);
/// Makes the context the thread's current one, until `pop_context`. It fails only while the process exits.
bool push_context(CUcontext context);
void pop_context();

/// A green context: some of a GPU's SMs, to which the kernels of its streams are confined. It is never destroyed.
struct Partition {
  CUgreenCtx handle = nullptr;
  int multiprocessors = 0;

  [[nodiscard]] cudaStream_t make_stream() const;
};

/// Divides a GPU's SMs into two parts of about the same size. The result is empty if the driver cannot.
std::vector<Partition> halve(int ordinal);

}  // namespace halfweight::gpu
