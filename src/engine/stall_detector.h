// Tells a stuck step from a slow one, by looking at the thread that runs it at regular intervals.
//
// Time is counted in observations, not by the clock, so a process that is suspended for an hour loses only one
// interval. A thread that computes is alive, however slow it is: a large model on a CPU may take many minutes for a
// step. Waiting for a GPU does not count as computing, since the driver may spin.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "base/clock.h"

namespace halfweight {

struct StallLimits {
  /// How long a step may wait for the device, or sleep, without a break.
  Clock::duration waiting = std::chrono::minutes(1);
  /// How long a step may take even if its thread computes. It is set where any call into a driver could spin for ever.
  std::optional<Clock::duration> overall;
};

class StallDetector {
 public:
  struct Observation {
    /// The number of the step in progress, or 0 if there is none.
    std::uint64_t step = 0;
    bool awaits_device = false;
    /// The CPU time of the step's thread.
    Clock::duration cpu_time{};
  };

  explicit StallDetector(StallLimits limits) : limits_(limits) {}

  [[nodiscard]] Clock::duration interval() const { return limits_.waiting / kIntervalsOfWaiting; }
  /// How long the step in progress has been observed.
  [[nodiscard]] Clock::duration age() const { return age_; }

  /// Takes the next observation, and returns whether the step is stuck.
  bool is_stuck(const Observation& seen) {
    const bool same_step = seen.step != 0 && seen.step == last_.step;
    const bool waits = seen.awaits_device || seen.cpu_time == last_.cpu_time;
    age_ = same_step ? age_ + interval() : Clock::duration{};
    intervals_waited_ = same_step && waits ? intervals_waited_ + 1 : 0;
    last_ = seen;
    return intervals_waited_ >= kIntervalsOfWaiting || (limits_.overall && age_ >= *limits_.overall);
  }

 private:
  static constexpr int kIntervalsOfWaiting = 60;

  StallLimits limits_;
  Observation last_;
  Clock::duration age_{};
  int intervals_waited_ = 0;
};

}  // namespace halfweight
