#pragma once

#include <filesystem>

#include "halfweight/engine.h"
#include "halfweight/prune.h"
#include "prune/calibration.h"

namespace halfweight {

/// Lets the model in `folder` write its own calibration text (Williams et al., arXiv 2410.17170), sampled at
/// temperature 1. Each document opens with a random token, so that topics vary; when one ends, another follows it
/// until the window is full. `device` is not `kAuto`. `PruneOptions::write_calibration`, if set, writes instead.
Windows write_calibration(const std::filesystem::path& folder, const Model& model, Device device,
                          const PruneOptions& options, const Progress& progress);

/// Writes such text with an idle engine that has `model` loaded.
Windows write_windows(Engine& engine, const Model& model, const PruneOptions& options, int samples, int window,
                      const Progress& progress);

}  // namespace halfweight
