// The rounding of the FP8 KV cache.
#include "format/fp8_cache.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "base/half.h"

namespace halfweight::test {
namespace {

TEST(Fp8Cache, KeepsFourBitsBesideAnOutlierAndIsExactInBothTypes) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  for (int exponent = -30; exponent <= 4; ++exponent) {
    std::vector<float> vector(64);
    for (float& channel : vector) channel = std::ldexp(normal(random), exponent);
    vector[3] = std::ldexp(1000.0F, exponent);
    std::vector<float> rounded = vector;
    format::round_for_cache(rounded);
    for (std::size_t i = 0; i < vector.size(); ++i) {
      EXPECT_NEAR(rounded[i], vector[i], std::max({std::abs(vector[i]) / 16, vector[3] * 0x1p-17F, 0x1p-25F}));
      for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
        EXPECT_EQ(to_float(to_half(rounded[i], dtype), dtype), rounded[i]);
      }
    }
  }
}

TEST(Fp8Cache, SaturatesWhatIsTooLargeOrNoNumber) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  std::vector<float> vector = {65504, -1e30F, kInfinity, -kInfinity, std::nanf(""), 16, 0};
  format::round_for_cache(vector);
  EXPECT_THAT(vector, testing::ElementsAre(30720, -30720, 30720, -30720, 30720, 16, 0));
}

TEST(Fp8Cache, OffsetsOnlyTheChannelsThatRopeTurnsSlowly) {
  EXPECT_EQ(format::key_offset(300, 0, 2), 300);
  EXPECT_EQ(format::key_offset(300, 1e-5F, 2), 600);
  EXPECT_EQ(format::key_offset(300, 0.1F, 2), 0);
}

}  // namespace
}  // namespace halfweight::test
