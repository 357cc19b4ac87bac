#pragma once

#include <filesystem>

#include "compress/calibration.h"
#include "halfweight/compression.h"
#include "halfweight/engine.h"

namespace halfweight {

/// Lets the model in `folder` write its own calibration text (Williams et al., arXiv 2410.17170), sampled at
/// temperature 1. Each document opens with a random token, so that topics vary; when one ends, another follows it
/// until the window is full. `device` is not `kAuto`. `CalibrationOptions::write`, if set, writes instead.
Windows write_calibration(const std::filesystem::path& folder, const Model& model, Device device,
                          const CalibrationOptions& options, const Progress& progress);

/// Writes such text with an idle engine that has `model` loaded.
Windows write_windows(Engine& engine, const Model& model, const CalibrationOptions& options, int samples, int window,
                      const Progress& progress);

}  // namespace halfweight
