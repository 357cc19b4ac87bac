#include "backend/gpu/runtime/nvidia/driver_api.h"

#include <cudaTypedefs.h>

#include <array>

namespace halfweight::gpu {
namespace {

constexpr unsigned kOldestVersion = 12000;
constexpr unsigned kGreenStreamsVersion = 12050;

#define HALFWEIGHT_DRIVER(name, type_version, version) driver_function<PFN_##name##_v##type_version>(#name, version)

/// The driver's and the runtime's errors have the same numbers.
void check_driver(CUresult status) { check(static_cast<cudaError_t>(status), "starting up"); }

CUdevice device_of(int ordinal) {
  CUdevice device = 0;
  check_driver(HALFWEIGHT_DRIVER(cuDeviceGet, 2000, kOldestVersion)(&device, ordinal));
  return device;
}

}  // namespace

CUcontext primary_context(int ordinal) {
  CUcontext context = nullptr;
  check_driver(HALFWEIGHT_DRIVER(cuDevicePrimaryCtxRetain, 7000, kOldestVersion)(&context, device_of(ordinal)));
  return context;
}

bool push_context(CUcontext context) {
  static const auto push = HALFWEIGHT_DRIVER(cuCtxPushCurrent, 4000, kOldestVersion);
  return push(context) == CUDA_SUCCESS;
}

void pop_context() {
  static const auto pop = HALFWEIGHT_DRIVER(cuCtxPopCurrent, 4000, kOldestVersion);
  CUcontext popped = nullptr;
  pop(&popped);
}

cudaStream_t Partition::make_stream() const {
  CUstream stream = nullptr;
  const auto create = HALFWEIGHT_DRIVER(cuGreenCtxStreamCreate, 12050, kGreenStreamsVersion);
  check_driver(create(&stream, handle, CU_STREAM_NON_BLOCKING, 0));
  return stream;
}

std::vector<Partition> halve(int ordinal) {
  if (HALFWEIGHT_DRIVER(cuGreenCtxStreamCreate, 12050, kGreenStreamsVersion) == nullptr) return {};
  const auto get = HALFWEIGHT_DRIVER(cuDeviceGetDevResource, 12040, kGreenStreamsVersion);
  const auto split = HALFWEIGHT_DRIVER(cuDevSmResourceSplitByCount, 12040, kGreenStreamsVersion);
  const auto describe = HALFWEIGHT_DRIVER(cuDevResourceGenerateDesc, 12040, kGreenStreamsVersion);
  const auto create = HALFWEIGHT_DRIVER(cuGreenCtxCreate, 12040, kGreenStreamsVersion);

  const CUdevice device = device_of(ordinal);
  CUdevResource all{};
  std::array<CUdevResource, 2> parts{};
  unsigned groups = 1;
  if (get(device, &all, CU_DEV_RESOURCE_TYPE_SM) != CUDA_SUCCESS) return {};
  // Hopper's SMs come in groups of eight, within which clusters of any size can run.
  const unsigned first_half = all.sm.smCount / 16 * 8;
  if (split(parts.data(), &groups, &all, &parts[1], 0, first_half) != CUDA_SUCCESS || groups != 1) return {};

  std::vector<Partition> halves;
  for (CUdevResource& part : parts) {
    Partition& half = halves.emplace_back(Partition{.multiprocessors = static_cast<int>(part.sm.smCount)});
    CUdevResourceDesc description = nullptr;
    if (describe(&description, &part, 1) != CUDA_SUCCESS) return {};
    if (create(&half.handle, description, device, CU_GREEN_CTX_DEFAULT_STREAM) != CUDA_SUCCESS) return {};
  }
  return halves;
}

}  // namespace halfweight::gpu
