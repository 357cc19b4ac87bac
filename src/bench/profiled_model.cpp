#include "bench/profiled_model.h"

#include "backend/timing.h"
#include "base/clock.h"

namespace halfweight {

ProfiledModel::ProfiledModel(const ModelSource& source, const EngineOptions& options, const Progress& progress,
                             const Techniques& techniques, bool frees_windows) {
  if (techniques != Techniques{}) require_gpu(options.device, "the CPU has no techniques to switch off");
  const bool on_gpu = resolve_device(options.device) == Device::kCuda;
  // Measure the bandwidth first, since the cache will leave no memory for that.
  bytes_per_second = on_gpu ? gpu::measure_bandwidth() : cpu::measure_bandwidth();
  if (on_gpu) gpu::reset_peak_bytes();
  const auto make = [&](Device device, const Plan& planned, const auto&... arguments) {
    std::unique_ptr<ProfilingBackend> made = make_profiling_backend(device, planned, arguments..., techniques);
    plan = planned;
    backend = made.get();
    return made;
  };
  const auto start = Clock::now();
  loaded = load_model(source, options, 0, progress, make, frees_windows);
  load_seconds = seconds_since(start);
}

}  // namespace halfweight
