#include "halfweight/tune.h"

#include "backend/devices.h"
#include "backend/timing.h"
#include "base/clock.h"

namespace halfweight {

TuneReport tune(const ModelSource& source, const EngineOptions& options, const Progress& progress) {
  const auto start = Clock::now();
  require_gpu(options.device, "there is nothing to tune on the CPU");
  TuneReport report = gpu::tune(open_model(source, options), progress);
  report.seconds = seconds_since(start);
  return report;
}

}  // namespace halfweight
