#include "engine/stall_detector.h"

#include <gtest/gtest.h>

namespace halfweight {
namespace {

using namespace std::chrono_literals;

/// The second at which the detector first finds a step stuck, if it does within a day. It observes once a second.
template <typename LookAt>
std::optional<int> stuck_at(StallLimits limits, const LookAt& look_at) {
  StallDetector detector(limits);
  EXPECT_EQ(detector.interval(), 1s);
  for (int second = 0; second < 24 * 3600; ++second) {
    if (detector.is_stuck(look_at(second))) return second;
  }
  return std::nullopt;
}

using Observation = StallDetector::Observation;

TEST(StallDetector, AStepThatSleepsOrSpinsForTheDeviceIsStuck) {
  EXPECT_EQ(stuck_at({}, [](int /*second*/) { return Observation{.step = 1}; }), 60);
  EXPECT_EQ(
      stuck_at({}, [](int second) { return Observation{.step = 1, .awaits_device = true, .cpu_time = second * 1s}; }),
      60);
}

TEST(StallDetector, AStepThatComputesMayTakeAsLongAsTheOverallLimit) {
  const auto crawling = [](int second) { return Observation{.step = 1, .cpu_time = second / 50 * 1ms}; };
  EXPECT_EQ(stuck_at({}, crawling), std::nullopt);
  EXPECT_EQ(stuck_at({.overall = 10min}, crawling), 600);
}

TEST(StallDetector, SlowStepsAndIdlenessDoNotAddUp) {
  const auto slow = [](int second) { return Observation{.step = 1U + (second / 59), .awaits_device = true}; };
  EXPECT_EQ(stuck_at({.overall = 10min}, slow), std::nullopt);
  EXPECT_EQ(stuck_at({.overall = 10min}, [](int /*second*/) { return Observation{}; }), std::nullopt);
}

}  // namespace
}  // namespace halfweight
