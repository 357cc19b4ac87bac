#include "compress/calibration_size.h"

#include <algorithm>

#include "backend/devices.h"
#include "base/text.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

constexpr int kCpuSamples = 16;
constexpr int kCpuWindow = 256;
// The papers use 128 windows of 2048. Generating tokens is slow, so the windows that the model writes are shorter.
constexpr int kGpuSamples = 128;
constexpr int kGpuTextWindow = 2048;
constexpr int kGpuWrittenWindow = 512;
constexpr HeldOutSize kCpuHeldOut{.samples = 8, .window = 128};
constexpr HeldOutSize kGpuHeldOut{.samples = 16, .window = 512};

CalibrationSize settle(const Model& model, Device device, const CalibrationOptions& options, int gpu_window) {
  const bool on_gpu = device == Device::kCuda;
  const auto window_or = [&](int usual) {
    return options.window != 0 ? options.window : std::min(usual, model.max_positions);
  };
  const int samples = options.samples != 0 ? options.samples : (on_gpu ? kGpuSamples : kCpuSamples);
  const int window = window_or(on_gpu ? gpu_window : kCpuWindow);
  if (samples < 1) throw InvalidArgument(text("samples is ", samples, "; give at least 1, or 0 to suit the device"));
  if (window < 2 || window > model.max_positions) {
    throw InvalidArgument(text("window is ", window, "; give from 2 to the model's context of ", model.max_positions,
                               " tokens, or 0 to suit the device"));
  }
  return {.samples = samples,
          .window = window,
          .least_window = window_or(kCpuWindow),
          .held_out = held_out_size(model, device)};
}

}  // namespace

HeldOutSize held_out_size(const Model& model, Device device) {
  const HeldOutSize usual = device == Device::kCuda ? kGpuHeldOut : kCpuHeldOut;
  return {.samples = usual.samples, .window = std::min(usual.window, model.max_positions)};
}

CalibrationSize written_calibration_size(const Model& model, Device device, const CalibrationOptions& options) {
  return settle(model, device, options, kGpuWrittenWindow);
}

CalibrationSize calibration_size(const std::filesystem::path& model, const CalibrationOptions& options) {
  return settle(open_model(model, options.dtype), resolve_device(options.device), options, kGpuTextWindow);
}

}  // namespace halfweight
