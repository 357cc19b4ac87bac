#include "engine/mask_wait.h"

#include <gtest/gtest.h>

namespace halfweight {
namespace {

Clock::time_point at_microseconds(int count) { return Clock::time_point(std::chrono::microseconds(count)); }

TEST(MaskWait, WaitsWhileTheDeviceWorksAndThenByTheShareOfMissingMasks) {
  MaskWait wait(at_microseconds(0), at_microseconds(1000));
  EXPECT_TRUE(wait.before_late_draws(at_microseconds(5000), true, 1, 41));
  EXPECT_EQ(wait.before_late_draws(at_microseconds(5050), false, 1, 41), at_microseconds(5100));
  EXPECT_EQ(wait.before_late_draws(at_microseconds(5050), false, 20, 40), at_microseconds(9000));
  EXPECT_EQ(wait.before_late_draws(at_microseconds(5050), false, 40, 40), at_microseconds(15'000));
  EXPECT_FALSE(wait.before_late_draws(at_microseconds(15'000), false, 40, 40));
  EXPECT_FALSE(wait.before_late_draws(at_microseconds(2'000'000), true, 1, 41));  // The device may be stuck.
}

TEST(MaskWait, WaitsForTheEndOfABurstThatBeginsAfterTheDeviceIsDone) {
  MaskWait wait(at_microseconds(0), at_microseconds(1000));
  EXPECT_TRUE(wait.before_late_draws(at_microseconds(5000), true, 64, 64));
  for (int missing = 63; missing > 0; --missing) {
    EXPECT_TRUE(wait.before_late_draws(at_microseconds(7000 - (20 * missing)), false, missing, 64)) << missing;
  }
  EXPECT_FALSE(wait.before_late_draws(at_microseconds(7300), false, 1, 64));
}

}  // namespace
}  // namespace halfweight
