#include "backend/devices.h"

#include "backend/cpu/cpu.h"
#include "backend/cpu/matrix.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu_presence.h"
#include "base/text.h"
#include "halfweight/error.h"

namespace halfweight {

bool cuda_available() { return gpu::obstacle().empty(); }

std::vector<std::string> device_notices(Device device) {
  if (device != Device::kAuto) return {};
  // Whoever installed a build for GPUs expects one, also where none shows, as in a container that was not given it.
  const bool expects_gpu = GPU_IN_BUILD != 0 || machine_has_gpu();
  const std::string obstacle = expects_gpu ? gpu::obstacle() : "";
  if (obstacle.empty()) return {};
  return {text("running on the CPU, since ", obstacle, ", or choose the CPU with --device cpu")};
}

Device resolve_device(Device device) {
  if (device == Device::kCpu) return device;
  const std::string obstacle = gpu::obstacle();
  if (obstacle.empty()) return Device::kCuda;
  if (device == Device::kAuto) return Device::kCpu;
  throw Error(text("cannot run on the GPU: ", obstacle, ", or use --device cpu"));
}

void require_gpu(Device device, std::string_view refusal, int ordinal) {
  const std::string obstacle = gpu::obstacle(ordinal);
  if (!obstacle.empty()) throw InvalidArgument(text(refusal, ", and no GPU can be used: ", obstacle));
  if (device == Device::kCpu) throw InvalidArgument(text(refusal, "; use --device cuda"));
}

DeviceDefaults defaults_of(Device device) {
  // On an H100, 1024 mixed tokens take about 30 ms for a model of 8 billion weights. A newcomer waits for three steps:
  // the two in flight, and its own.
  if (device == Device::kCuda) {
    return {.slots = 256,
            .step_tokens = 2048,
            .step_samples = 256,
            .mixed_tokens = 1024,
            .token_multiple = 256,
            .verified_tokens = 32};
  }
  return {.slots = 256,
          .step_tokens = 512,
          .step_samples = 64,
          .mixed_tokens = 128,
          .verified_tokens = 8,
          .cache_bytes = 1 << 30};
}

std::int64_t gpu_memory_of(Device device) { return device == Device::kCuda ? gpu::total_memory() : 0; }

std::unique_ptr<Backend> make_backend(Device device, const Plan& plan, const TensorSource& tensors,
                                      const BackendOptions& options, const Progress& progress) {
  return make_profiling_backend(device, plan, tensors, options, progress, {});
}

std::unique_ptr<ProfilingBackend> make_profiling_backend(Device device, const Plan& plan, const TensorSource& tensors,
                                                         const BackendOptions& options, const Progress& progress,
                                                         const Techniques& techniques) {
  return device == Device::kCuda ? gpu::make_backend(plan, tensors, options, progress, techniques)
                                 : cpu::make_backend(plan, tensors, options, progress);
}

std::unique_ptr<CalibrationRunner> make_calibration_runner(Device device, const Plan& plan, const TensorSource& tensors,
                                                           const BackendOptions& options, int pages) {
  return (device == Device::kCuda ? gpu::make_runner : cpu::make_runner)(plan, tensors, options, pages);
}

std::unique_ptr<pruning::Workbench> pruning::make_workbench(Device device) {
  return device == Device::kCuda ? gpu::make_workbench() : cpu::make_workbench();
}

std::int64_t bytes_on_cpu(const PlannedMatrix& matrix, std::int64_t nonzeros, DType dtype) {
  return cpu::packed_bytes(matrix, nonzeros, dtype);
}

}  // namespace halfweight
