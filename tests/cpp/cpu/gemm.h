// Holds a packed matrix, and its GEMM, to the weights that it must have.
#pragma once

#include <cmath>
#include <random>

#include "backend/cpu/matrix.h"
#include "backend/cpu/multiplier.h"
#include "cpu/instruction_sets.h"

namespace halfweight::test {

inline void expect_rows(const cpu::Matrix& matrix, const std::vector<float>& weights) {
  std::vector<float> unpacked(weights.size());
  for (std::int64_t r = 0; r < matrix.view().rows; ++r) matrix.read_row(r, &unpacked[r * matrix.view().columns]);
  EXPECT_TRUE(unpacked == weights);
}

class GemmTest : public InstructionSetTest {
 protected:
  static std::vector<float> multiply(const cpu::Matrix& matrix, std::span<const float> x,
                                     std::span<const float> bias = {}, cpu::Write write = cpu::Write::kSet) {
    const cpu::MatrixView& view = matrix.view();
    const std::int64_t tokens = std::ssize(x) / view.columns;
    cpu::Multiplier multiplier(kernels(), tokens, view.columns);
    std::vector<float> y(tokens * view.rows, 1);
    multiplier.set_input(x.data(), tokens, view.columns);
    multiplier.multiply(view, bias, y.data(), write);
    return y;
  }

  static std::vector<float> random_values(std::int64_t count) {
    std::mt19937 random(2);
    std::normal_distribution<float> normal;
    std::vector<float> values(count);
    std::ranges::generate(values, [&] { return normal(random); });
    return values;
  }

  /// Compares with float64, for a batch of each size.
  static void expect_weights(const cpu::Matrix& matrix, const std::vector<float>& weights,
                             std::initializer_list<std::int64_t> batches) {
    expect_rows(matrix, weights);
    const std::int64_t rows = matrix.view().rows;
    const std::int64_t columns = matrix.view().columns;
    constexpr double kEpsilon = std::numeric_limits<float>::epsilon();
    for (const std::int64_t tokens : batches) {
      const std::vector<float> x = random_values(tokens * columns);
      const std::vector<float> y = multiply(matrix, x);
      // The int4 GEMM moves an input by at most 2^-22 of the largest beside it.
      const double moved = matrix.view().codec.values == cpu::ValueCode::kInt4
                               ? 2 * kEpsilon * std::abs(std::ranges::max(x, {}, [](float v) { return std::abs(v); }))
                               : 0;
      for (std::int64_t i = 0; i < std::ssize(y); ++i) {
        double sum = 0;
        double size = 0;
        double squares = 0;
        for (std::int64_t c = 0; c < columns; ++c) {
          const double weight = weights[(i % rows * columns) + c];
          const double term = weight * x[(i / rows * columns) + c];
          sum += term;
          size += std::abs(term);
          squares += weight * weight;
        }
        // Both kinds of rounding add up like a random walk.
        const double tolerance = (std::sqrt(cpu::kDepth) * kEpsilon * size) + (3 * moved * std::sqrt(squares));
        ASSERT_NEAR(y[i], sum, tolerance) << "output " << i << " of " << tokens << " tokens";
      }
    }
  }
};

}  // namespace halfweight::test
