// Decides how long an `EngineLoop` waits between two steps for the masks of constrained requests.
#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

#include "base/clock.h"

namespace halfweight {

class MaskWait {
 public:
  /// When to ask again, if no mask has come by then. It is empty if the loop should go on at once.
  using Deadline = std::optional<Clock::time_point>;

  MaskWait() = default;
  /// For the wait after a step that ran between these times.
  MaskWait(Clock::time_point start, Clock::time_point end)
      : step_end_(end),
        last_seen_working_(end),
        grace_(std::min<Clock::duration>((end - start) / kGraceDivisor, kLongestGrace)) {}

  /// For requests that sit the next step out unless their masks come. They get a share of the last step's time.
  [[nodiscard]] Deadline before_step(Clock::time_point now) const { return ahead_of(now, step_end_ + grace_); }

  /// For a step in flight, of whose `samples` some are late draws `without_mask`. Waiting is free while the device
  /// works. After that it delays the other samples, whereas going on costs each of those without a mask another step.
  /// So the loop waits until both losses are equal. It counts anew whenever a mask comes, since masks come in bursts,
  /// and otherwise the last few of each burst would always miss their step.
  Deadline before_late_draws(Clock::time_point now, bool device_works, int without_mask, int samples) {
    if (without_mask < std::exchange(without_mask_, without_mask)) last_mask_ = now;
    if (device_works) {
      last_seen_working_ = now;
      return ahead_of(now, std::min(now + kPollInterval, step_end_ + kLongestWait));
    }
    const Clock::duration fair = (last_seen_working_ - step_end_) * without_mask / std::max(1, samples - without_mask);
    const Clock::time_point until = std::max(last_seen_working_ + fair, last_mask_ + std::max(fair, kGapInBurst));
    return ahead_of(now, std::min(until, last_seen_working_ + kLongestIdle));
  }

 private:
  static constexpr int kGraceDivisor = 3;
  static constexpr Clock::duration kLongestGrace = std::chrono::milliseconds(1);
  static constexpr Clock::duration kPollInterval = std::chrono::microseconds(50);
  static constexpr Clock::duration kGapInBurst = std::chrono::microseconds(250);
  static constexpr Clock::duration kLongestIdle = std::chrono::milliseconds(10);
  /// The watchdog sees a stuck device only during a step.
  static constexpr Clock::duration kLongestWait = std::chrono::seconds(1);

  static Deadline ahead_of(Clock::time_point now, Clock::time_point deadline) {
    return now < deadline ? Deadline(deadline) : std::nullopt;
  }

  Clock::time_point step_end_;
  Clock::time_point last_seen_working_;
  Clock::time_point last_mask_;
  int without_mask_ = 0;
  Clock::duration grace_{};
};

}  // namespace halfweight
