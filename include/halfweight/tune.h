// Profiles the choices that depend on the GPU, and keeps them for later runs.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "halfweight/options.h"

namespace halfweight {

struct TuneReport {
  struct Choice {
    /// A matrix, such as "6144x4096 bitmap12 bfloat16", or heads, such as "32/8 heads of 128".
    std::string subject;
    /// "gemv_tokens" or "flat_tokens": the most tokens that take that path. Or "wave_items": the pieces into which a
    /// step's contexts are split for decode attention.
    std::string setting;
    int built_in = 0;
    int tuned = 0;
    /// How much longer than the best it took, in the case where that is most: 0.05 is 5%.
    double built_in_loss = 0;
    double tuned_loss = 0;
  };
  std::string device_name;
  /// The file that holds the choices now.
  std::filesystem::path table;
  double seconds = 0;
  std::vector<Choice> choices;
};

/// Times each distinct matrix of a model and its attention, and adds the results to this GPU's table in the user's
/// cache, where every later engine finds them. Of the options, the device, format and dtype apply. On the CPU, which
/// has nothing to tune, it throws `InvalidArgument`.
TuneReport tune(const ModelSource& source, const EngineOptions& options = {}, const Progress& progress = {});

}  // namespace halfweight
