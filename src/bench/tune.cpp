#include "halfweight/tune.h"

#include <chrono>

#include "backend/gpu/gpu.h"

namespace halfweight {

TuneReport tune(const ModelSource& source, const EngineOptions& options, const Progress& progress) {
  const auto start = std::chrono::steady_clock::now();
  require_gpu(options.device, "there is nothing to tune on the CPU");
  TuneReport report = gpu::tune(open_model(source, options.dtype), options.format, progress);
  report.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return report;
}

}  // namespace halfweight
