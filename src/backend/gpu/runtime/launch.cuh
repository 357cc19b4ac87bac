// Launches the kernels of a source file, which is for Hopper unless it defines HALFWEIGHT_AMPERE or HALFWEIGHT_PORTABLE
// before its includes. Device code is never linked across files, so an inline function may differ between kernel sets.
//
// Dependent launch: on Hopper, a kernel may start while the ones before it in the stream still run.
// Each of them, but the persistent one, calls `await_inputs` in at least one thread of each block that has work, before
// it touches anything that an earlier kernel of the step reads or writes. Weights and the step's uploaded tables may be
// read before that, and so may the cache entries of earlier steps: a step's last kernel releases only after it has
// awaited, and so does prefill attention.
//
// Order of blocks: outside a cooperative launch or a cluster, a block may wait only for blocks of a lower index. That
// assumes that the GPU starts a grid's blocks in the order of their indices. NVIDIA's GPUs do, and CUB's scans rely on
// it too, but CUDA does not promise it. Drawing the indices from an atomic counter would cost each block a trip to L2
// before its first load. On a GPU that broke the order, results would still be right, or a `Deadline` would run out.
#pragma once

#include "backend/gpu/runtime/context.h"

namespace halfweight::gpu {

#ifdef HALFWEIGHT_PORTABLE
constexpr KernelSet kKernelSet = KernelSet::kPortable;
#elif defined(HALFWEIGHT_AMPERE)
constexpr KernelSet kKernelSet = KernelSet::kAmpere;
#else
constexpr KernelSet kKernelSet = KernelSet::kHopper;
#endif

/// Lets the next kernel start once every block has called this or ended.
__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Waits until the previous kernel has ended and its writes are visible.
__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Names the type of a kernel's parameter, inside `decltype`.
template <typename Parameter>
Parameter parameter_of(void (*function)(Parameter));

template <auto Function, typename Arguments>
void launch(const Grid& grid, Stream stream, const Arguments& arguments) {
  const decltype(parameter_of(Function))& parameter = arguments;
  launch_kernel(reinterpret_cast<const void*>(Function), grid, stream, static_cast<const void*>(&parameter));
}

}  // namespace halfweight::gpu
