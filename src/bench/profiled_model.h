#pragma once

#include "backend/profiling.h"
#include "engine/loading.h"

namespace halfweight {

/// A model that is loaded for a benchmark, with what the benchmark needs to know beside it.
struct ProfiledModel {
  /// The arguments are those of `load_model`. Techniques that are switched off need the GPU.
  ProfiledModel(const ModelSource& source, const EngineOptions& options, const Progress& progress,
                const Techniques& techniques, bool frees_windows);

  /// The device's measured memory bandwidth.
  double bytes_per_second = 0;
  double load_seconds = 0;
  Plan plan;
  /// `loaded` owns the back end, unless it has been moved into an engine.
  ProfilingBackend* backend = nullptr;
  LoadedModel loaded;
};

}  // namespace halfweight
