#include <cmath>
#include <vector>

#include "cpu/instruction_sets.h"

namespace halfweight::test {
namespace {

constexpr double kEpsilon = std::numeric_limits<float>::epsilon();

class Elementwise : public InstructionSetTest {};

TEST_P(Elementwise, GateOverTheWholeRange) {
  std::vector<float> gates = {0, 1e-30F, -1e-30F, 1e30F, -1e30F, 200, -200};
  for (int i = -8700; i < 8700; ++i) gates.push_back(static_cast<float>(i) / 100);
  const std::vector<float> ups(gates.size(), -1.5F);
  std::vector<float> out(gates.size());
  kernels().gate(gates.data(), ups.data(), std::ssize(gates), out.data());
  for (std::size_t i = 0; i < gates.size(); ++i) {
    const double expected = -1.5 * gates[i] / (1 + std::exp(-static_cast<double>(gates[i])));
    ASSERT_NEAR(out[i], expected, (4 * kEpsilon * std::abs(expected)) + 1e-80) << "gate " << gates[i];
  }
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

INSTANTIATE_TEST_SUITE_P(Cpu, Elementwise, all_instruction_sets(), instruction_set_label);

}  // namespace
}  // namespace halfweight::test
