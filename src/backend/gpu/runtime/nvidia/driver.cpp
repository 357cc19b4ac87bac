#include "backend/gpu/runtime/nvidia/driver.h"

#include "base/text.h"

namespace halfweight::gpu {
namespace {

std::string version_text(int version) { return text(version / 1000, ".", version % 1000 / 10); }

std::string too_old(const DriverReport& report) {
  return text("the NVIDIA driver supports CUDA up to ", version_text(report.driver_version),
              ", but halfweight was built with CUDA ", version_text(report.toolkit_version));
}

}  // namespace

std::string obstacle_in(const DriverReport& report) {
  if (report.status == cudaErrorInsufficientDriver) {
    if (report.driver_version == 0) {
      return "CUDA finds no usable GPU, as there is no NVIDIA driver; install one (a container also needs --gpus all)";
    }
    return text(too_old(report), "; update the driver (CUDA 12 needs version 525, and CUDA 13 version 580)");
  }
  if (report.status != cudaSuccess) {
    return text("CUDA finds no usable GPU (", cudaGetErrorString(report.status),
                "); check nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  if (report.major < 8) {
    return text(report.name, " has compute capability ", report.major, ".", report.minor,
                "; choose an Ampere GPU (8.0) or a newer one with CUDA_VISIBLE_DEVICES");
  }
  // The build has machine code up to Hopper. A driver cannot compile the PTX of a toolkit that is newer than itself.
  if (report.major > 9 && report.driver_version < report.toolkit_version) {
    return text(too_old(report), ", and the driver has to compile its kernels for ", report.name,
                "; update the driver");
  }
  return {};
}

}  // namespace halfweight::gpu
