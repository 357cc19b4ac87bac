// Times single steps of any mix of decoding and prompts, straight on the back end.
#pragma once

#include "halfweight/bench.h"

namespace halfweight {

/// Some requests of a step, which each compute `tokens` tokens after `cached` earlier ones. With 1 token they decode.
struct StepPart {
  int requests = 1;
  int tokens = 1;
  int cached = 0;
};

struct StepWorkload {
  std::vector<std::vector<StepPart>> steps;
  /// Each step is repeated for this long, and at least twice.
  double seconds = 0.5;
  /// Also reports where the time of each step goes.
  bool profile = false;
};

struct StepReport {
  struct Timing {
    int tokens = 0;
    int repeats = 0;
    double microseconds = 0;
    /// The time to read the weights and the step's part of the KV cache, at the device's memory bandwidth.
    double floor_microseconds = 0;
    /// The additions and multiplications of the GEMMs and of attention, with zeros counted.
    double operations = 0;
    /// Empty unless the workload asks for a profile.
    std::vector<DecodeReport::PhaseTime> phases;
  };
  EngineInfo engine;
  /// The device's measured memory bandwidth.
  double bytes_per_second = 0;
  std::vector<Timing> steps;
};

/// It does not compute the cached tokens, so a step with a large context is timed as quickly as any other.
class StepBench {
 public:
  /// Loads the model with the limits and the KV cache that the workload needs, unless the options ask for more.
  StepBench(const ModelSource& source, EngineOptions options, StepWorkload workload, const Progress& progress = {},
            const Techniques& techniques = {});
  StepBench(const StepBench&) = delete;
  StepBench& operator=(const StepBench&) = delete;
  ~StepBench();

  StepReport run(const Progress& progress = {});

 private:
  StepReport::Timing measure(const std::vector<StepPart>& parts);

  StepWorkload workload_;
  std::unique_ptr<ProfiledModel> model_;
};

}  // namespace halfweight
