// What only the CUDA driver's own API can do. Its functions are looked up at run time, so nothing links to the driver.
#pragma once

#include <cuda.h>

#include "backend/gpu/runtime/cuda.h"

namespace halfweight::gpu {

/// The driver's function as CUDA 12.0 defined it. `Function` is its pointer type.
template <typename Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), "starting up");
  return reinterpret_cast<Function>(function);
}

// cuda.h may define a name as a macro for a later version of it. The driver is asked for the name as it is written.
#define HALFWEIGHT_DRIVER(name) ::halfweight::gpu::driver_function<decltype(&(name))>(#name)

/// The context in which CUDA's runtime, and so also PyTorch, works on a GPU. It is never released.
CUcontext primary_context(int ordinal);
/// Makes the context the thread's current one, until `pop_context`. It fails only while the process exits.
bool push_context(CUcontext context);
void pop_context();

}  // namespace halfweight::gpu
