#include "backend/gpu/runtime/context.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <string_view>

#include "backend/gpu/gpu.h"
#include "backend/gpu/runtime/cuda.h"
#include "base/text.h"
#ifndef HALFWEIGHT_HIP
#include "backend/gpu/runtime/nvidia/driver.h"
#endif

namespace halfweight::gpu {
namespace {

struct TargetInfo {
  std::string_view name;
  int shared_bytes;
};

/// In the order of `KernelSet`.
constexpr std::array<TargetInfo, 3> kTargets{
    {{"hopper", std::numeric_limits<int>::max()}, {"ampere", 99 * 1024}, {"portable", 64 * 1024}}};

KernelSet own_target([[maybe_unused]] const cudaDeviceProp& properties) {
#ifdef HALFWEIGHT_HIP
  return KernelSet::kPortable;
#else
  return properties.major == 9 ? KernelSet::kHopper : KernelSet::kAmpere;
#endif
}

KernelSet chosen_target(const cudaDeviceProp& properties) {
  const KernelSet own = own_target(properties);
  const char* const name = std::getenv("HALFWEIGHT_GPU_KERNELS");
  if (name == nullptr || *name == '\0') return own;
  std::string choices;
  for (auto i = static_cast<std::size_t>(own); i < kTargets.size(); ++i) {
    if (kTargets[i].name == name) return static_cast<KernelSet>(i);
    choices += text(choices.empty() ? "" : " or ", kTargets[i].name);
  }
  throw InvalidArgument(text("HALFWEIGHT_GPU_KERNELS is '", name, "', but ", properties.name, " runs ", choices));
}

}  // namespace

std::string obstacle() {
  cudaDeviceProp properties{};
  const cudaError_t status = cudaGetDeviceProperties(&properties, 0);
  if (status != cudaSuccess) cudaGetLastError();
#ifdef HALFWEIGHT_HIP
  if (status != cudaSuccess)
    return text("HIP finds no usable GPU (", cudaGetErrorString(status), "); check the AMD driver");
  const std::string_view with_features = properties.gcnArchName;
  const std::string_view name = with_features.substr(0, with_features.find(':'));
  for (const std::string_view built : {HALFWEIGHT_HIP_ARCHITECTURES}) {
    if (built.substr(0, built.find(':')) == name) return {};
  }
  return text("this build of halfweight has no kernels for ", name,
              "; reinstall it with the CMake option HALFWEIGHT_HIP_ARCHITECTURES=", name);
#else
  DriverReport report{.status = status, .major = properties.major, .minor = properties.minor, .name = properties.name};
  cudaDriverGetVersion(&report.driver_version);
  if (std::string problem = obstacle_in(report); !problem.empty()) return problem;
  const KernelSet target = chosen_target(properties);
  if (is_built(target)) return {};
  return text("this build of halfweight lacks the ", kTargets[static_cast<std::size_t>(target)].name, " kernels for ",
              properties.name, "; rebuild it with `make install KERNELS=all` or `pip install .`");
#endif
}

const DeviceInfo& device_info() {
  static const DeviceInfo info = [] {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, 0), "starting up");
    const KernelSet target = chosen_target(properties);
    const auto& [name, shared_bytes] = kTargets[static_cast<std::size_t>(target)];
    return DeviceInfo{
        .name = text(properties.name, target == own_target(properties) ? "" : text(" (", name, " kernels)")),
        .target = target,
        .multiprocessors = properties.multiProcessorCount,
        .shared_bytes = std::min(static_cast<int>(properties.sharedMemPerBlockOptin), shared_bytes)};
  }();
  return info;
}

KernelSet current_kernel_set() { return device_info().target; }

std::int64_t free_device_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "starting up");
  return static_cast<std::int64_t>(free);
}

}  // namespace halfweight::gpu
