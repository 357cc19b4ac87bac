#pragma once

#include <functional>
#include <memory>

#include "backend/devices.h"
#include "engine/scheduler.h"
#include "engine/stall_detector.h"
#include "halfweight/engine.h"

namespace halfweight {

/// A model on its device, with the cache allocated: all that an `Engine` or an `EngineLoop` runs on.
struct LoadedModel {
  EngineInfo info;
  std::unique_ptr<Backend> backend;
  SchedulerOptions scheduling;
  StallLimits stall_limits;
};

/// A caller that builds its own steps, with one page table for all layers, passes false for `frees_windows`.
LoadedModel load_model(const ModelSource& source, EngineOptions options, int token_count, const Progress& progress,
                       const std::function<decltype(make_backend)>& make = make_backend, bool frees_windows = true);

}  // namespace halfweight
