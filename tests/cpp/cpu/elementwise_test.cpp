#include <cmath>
#include <vector>

#include "cpu/instruction_sets.h"

namespace halfweight::test {
namespace {

constexpr double kEpsilon = std::numeric_limits<float>::epsilon();

class Elementwise : public InstructionSetTest {};

std::vector<float> whole_range() {
  std::vector<float> values = {0, 1e-30F, -1e-30F, 1e30F, -1e30F, 200, -200};
  for (int i = -8700; i < 8700; ++i) values.push_back(static_cast<float>(i) / 100);
  return values;
}

class Gates : public InstructionSetTest {
 protected:
  static void check(Activation activation, double relative, double absolute, double (*exact)(double gate, double up)) {
    std::vector<float> in = whole_range();
    const std::size_t count = in.size();
    for (std::size_t i = 0; i < count; ++i) in.push_back(std::array{-1.5F, 9.0F, -9.0F}[i % 3]);
    std::vector<float> out(count);
    kernels().activate(activation, in.data(), std::ssize(out), out.data());
    for (std::size_t i = 0; i < count; ++i) {
      const double expected = exact(in[i], in[count + i]);
      ASSERT_NEAR(out[i], expected, (relative * std::abs(expected)) + absolute) << "gate " << in[i];
    }
    for (const std::array<float, 2> pair : {std::array{NAN, 1.0F}, std::array{1.0F, NAN}}) {
      kernels().activate(activation, pair.data(), 1, out.data());
      EXPECT_TRUE(std::isnan(out[0]));
    }
  }
};

TEST_P(Gates, SwiGlu) {
  check(Activation::kSwiGlu, 4 * kEpsilon, 1e-80, [](double g, double u) { return g / (1 + std::exp(-g)) * u; });
}

TEST_P(Gates, GeGlu) {
  check(Activation::kGeGlu, 4 * kEpsilon, 8 * kEpsilon, [](double g, double u) {
    return g / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (g + (0.044715 * g * g * g)))) * u;
  });
}

TEST_P(Gates, ClampedSwiGlu) {
  check(Activation::kClampedSwiGlu, 4 * kEpsilon, 8 * kEpsilon, [](double g, double u) {
    g = std::min(g, 7.0);
    return g / (1 + std::exp(-1.702 * g)) * (std::clamp(u, -7.0, 7.0) + 1);
  });
}

TEST_P(Elementwise, SoftCapKeepsAnOverflowVisible) {
  const std::vector<float> values = whole_range();
  std::vector<float> capped = values;
  capped.insert(capped.end(), {INFINITY, -INFINITY, NAN});
  kernels().soft_cap(capped.data(), std::ssize(capped), 30);
  for (std::size_t i = 0; i < values.size(); ++i)
    ASSERT_NEAR(capped[i], 30 * std::tanh(values[i] / 30.0), 60 * kEpsilon);
  for (const float value : std::span(capped).last(3)) EXPECT_TRUE(std::isnan(value));
}

TEST_P(Elementwise, SumOfSquaresAtEachLength) {
  std::vector<float> values;
  float expected = 0;
  for (int count = 1; count < 200; ++count) {
    values.push_back(static_cast<float>(count));
    expected += values.back() * values.back();
    ASSERT_EQ(kernels().sum_of_squares(values.data(), count), expected);
  }
}

TEST_P(Elementwise, NarrowRoundsToEvenAndMarksOverflow) {
  const std::vector<float> values = {1 + 0x1p-11F, 1 + 0x3p-11F, 0x1p-24F, 65504, 65520, -1e9F};
  std::vector<Half> out(2 * values.size());
  kernels().narrow(values.data(), std::ssize(values), DType::kFloat16, out.data(), 2);
  EXPECT_EQ(out, (std::vector<Half>{0x3C00, 0, 0x3C02, 0, 0x0001, 0, 0x7BFF, 0, 0x7FFF, 0, 0x7FFF, 0}));
}

INSTANTIATE_TEST_SUITE_P(Cpu, Gates, all_instruction_sets(), instruction_set_label);
INSTANTIATE_TEST_SUITE_P(Cpu, Elementwise, all_instruction_sets(), instruction_set_label);

}  // namespace
}  // namespace halfweight::test
