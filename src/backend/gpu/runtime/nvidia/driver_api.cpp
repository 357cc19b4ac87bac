#include "backend/gpu/runtime/nvidia/driver_api.h"

namespace halfweight::gpu {
namespace {

/// The driver's and the runtime's errors have the same numbers.
void check_driver(CUresult status) { check(static_cast<cudaError_t>(status), "starting up"); }

}  // namespace

CUcontext primary_context(int ordinal) {
  CUdevice device = 0;
  CUcontext context = nullptr;
  check_driver(HALFWEIGHT_DRIVER(cuDeviceGet)(&device, ordinal));
  check_driver(HALFWEIGHT_DRIVER(cuDevicePrimaryCtxRetain)(&context, device));
  return context;
}

bool push_context(CUcontext context) {
  static const auto push = HALFWEIGHT_DRIVER(cuCtxPushCurrent);
  return push(context) == CUDA_SUCCESS;
}

void pop_context() {
  static const auto pop = HALFWEIGHT_DRIVER(cuCtxPopCurrent);
  CUcontext popped = nullptr;
  pop(&popped);
}

}  // namespace halfweight::gpu
