#include "checkpoint/tensor.h"

#include <bit>
#include <cmath>
#include <limits>

#include "support/errors.h"

namespace halfweight {
namespace {

using test::error_of;
using testing::AllOf;
using testing::HasSubstr;

constexpr std::array kTypes = {DType::kBFloat16, DType::kFloat16};

// From an odd address, as a file with an unpadded header gives them.
template <typename T>
std::vector<Half> converted(const std::vector<T>& values, ElementType from, DType to) {
  std::vector<std::byte> bytes(1 + (values.size() * sizeof(T)));
  std::ranges::copy(std::as_bytes(std::span(values)), bytes.begin() + 1);
  std::vector<Half> out(values.size());
  convert({.name = "w", .type = from}, std::span(bytes).subspan(1), to, out);
  return out;
}

bool fits(float value, DType dtype) { return std::isfinite(to_float(to_half(value, dtype), dtype)); }

TEST(TensorTest, ConvertsEvery16BitValueAsTheCompilerDoes) {
  for (const DType from : kTypes) {
    for (const DType to : kTypes) {
      std::vector<Half> values;
      std::vector<Half> expected;
      for (int bits = 0; bits <= 0xFFFF; ++bits) {
        const float value = to_float(static_cast<Half>(bits), from);
        if (!fits(value, to)) continue;
        values.push_back(static_cast<Half>(bits));
        expected.push_back(to_half(value, to));
      }
      EXPECT_EQ(converted(values, element_type(from), to), expected);
    }
  }
}

TEST(TensorTest, RoundsFloat32AroundEveryTie) {
  for (const DType to : kTypes) {
    std::vector<float> values;
    std::vector<Half> expected;
    for (std::uint32_t high = 0; high < (1U << 20U); ++high) {
      for (const std::uint32_t low : {0U, 1U, 0xFFFU}) {
        const auto value = std::bit_cast<float>((high << 12U) | low);
        if (!fits(value, to)) continue;
        values.push_back(value);
        expected.push_back(to_half(value, to));
      }
    }
    EXPECT_EQ(converted(values, kStoredFloat32, to), expected);
  }
}

TEST(TensorTest, RefusesNonFiniteValuesByName) {
  using Limits = std::numeric_limits<float>;
  const auto refusal = AllOf(HasSubstr("\"w\""), HasSubstr("NaN or an infinity"));
  for (const float bad : {Limits::infinity(), -Limits::infinity(), Limits::quiet_NaN()}) {
    for (const DType to : kTypes) {
      std::vector<float> wide(5001);
      wide.back() = bad;
      EXPECT_THAT(error_of([&] { converted(wide, kStoredFloat32, to); }), refusal);
      for (const DType from : kTypes) {
        std::vector<Half> narrow(5001);
        narrow.back() = to_half(bad, from);
        EXPECT_THAT(error_of([&] { converted(narrow, element_type(from), to); }), refusal);
      }
    }
  }
}

TEST(TensorTest, RefusesValuesThatOverflow) {
  EXPECT_THAT(error_of([] { converted(std::vector{1.0F, -65520.0F}, kStoredFloat32, DType::kFloat16); }),
              AllOf(HasSubstr("-65520"), HasSubstr("--dtype bfloat16")));
  EXPECT_THAT(error_of([] { converted(std::vector{3.4e38F}, kStoredFloat32, DType::kBFloat16); }),
              HasSubstr("overflows bfloat16"));
}

}  // namespace
}  // namespace halfweight
