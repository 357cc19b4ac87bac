#include "sampling/rules.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>
#include <vector>

namespace halfweight::sampling {
namespace {

TEST(ExactMath, ExpIsWithinItsBound) {
  EXPECT_EQ(exact_exp(0), 1);
  for (int i = 0; i <= 80'000; ++i) {
    const float x = static_cast<float>(i) * -0.001F;
    ASSERT_NEAR(exact_exp(x) / std::exp(double{x}), 1, 2e-7 * (2 - x)) << x;
  }
}

TEST(ExactMath, LogIsAccurate) {
  EXPECT_EQ(exact_log(1), 0);
  for (int i = -40'000; i <= 40'000; ++i) {
    const float x = std::exp(static_cast<float>(i) * 0.002F);
    const double expected = std::log(double{x});
    ASSERT_NEAR(exact_log(x), expected, 4e-7 * std::abs(expected)) << x;
  }
}

TEST(Gumbel, IsAccurateAndBelowItsBoundInBothTails) {
  std::mt19937 random(1);
  std::vector<std::uint32_t> cases;
  for (unsigned shift = 0; shift < 32; ++shift) {
    for (const std::uint32_t bits : {1U << shift, (1U << shift) - 1}) cases.insert(cases.end(), {bits, ~bits});
    for (int i = 0; i < 1000; ++i) cases.push_back(static_cast<std::uint32_t>(random()) >> shift);
  }
  for (const std::uint32_t bits : cases) {
    ASSERT_NEAR(gumbel(bits), -std::log(-std::log1p(-(bits + 0.5) * 0x1p-32)), 4e-6) << bits;
    ASSERT_LT(gumbel(bits), gumbel_bound(bits)) << bits;
  }
}

TEST(Standing, OrdersByValueThenByLowerId) {
  const std::vector<float> rising = {-INFINITY, -3e38F, -1, -1e-45F, 0, 1e-45F, 1, 3e38F};
  for (std::size_t i = 1; i < rising.size(); ++i) {
    EXPECT_GT(standing(rising[i], 9), standing(rising[i - 1], 0));
    EXPECT_GT(standing(rising[i], 3), standing(rising[i], 4));
    EXPECT_EQ(value_of(standing(rising[i], 7)), rising[i]);
    EXPECT_EQ(token_of(standing(rising[i], 7)), 7);
  }
  EXPECT_EQ(standing(-0.0F, 5), standing(0.0F, 5));
}

TEST(Penalties, FollowVllm) {
  const SampleRequest query{.presence_penalty = 0.5F, .frequency_penalty = 0.25F, .repetition_penalty = 2};
  EXPECT_EQ(penalized(4, 0, query), 4);
  EXPECT_EQ(penalized(4, kInPrompt, query), 2);
  EXPECT_EQ(penalized(-4, kInPrompt, query), -8);
  EXPECT_EQ(penalized(4, 3, query), 2 - 0.75F - 0.5F);
  EXPECT_EQ(penalized(4, kInPrompt | 3, query), 2 - 0.75F - 0.5F);
}

TEST(Penalties, NeverOverflow) {
  EXPECT_TRUE(std::isfinite(penalized(50, 1, {.repetition_penalty = std::numeric_limits<float>::min()})));
  EXPECT_TRUE(std::isfinite(penalized(-50, 1, {.repetition_penalty = std::numeric_limits<float>::max()})));
  EXPECT_EQ(counted(kCountMask), kCountMask);
}

}  // namespace
}  // namespace halfweight::sampling
