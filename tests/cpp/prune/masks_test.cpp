#include "prune/masks.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "support/tensor_edits.h"

namespace halfweight {
namespace {

using testing::ElementsAre;

StoredMatrix matrix_from(const std::vector<float>& values, std::int64_t columns) {
  const test::RawTensor raw = test::float32_tensor({std::ssize(values) / columns, columns}, values);
  return {.info = {"w", raw.type, raw.shape}, .bytes = raw.bytes};
}

std::vector<float> values_of(const StoredMatrix& matrix) {
  return test::floats_of({matrix.info.type, matrix.info.shape, matrix.bytes});
}

// The rule, by sorting.
void prune_by_sorting(std::span<float> group, const std::vector<float>& norms, int percent) {
  std::vector<std::size_t> order(group.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(
      order, {}, [&](std::size_t i) { return std::pair(std::abs(group[i]) * norms[i % norms.size()], group[i] != 0); });
  for (const std::size_t i : std::span(order).first(group.size() * percent / 100)) group[i] = 0;
}

TEST(MasksTest, BothRulesAgreeWithSorting) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  for (int trial = 0; trial < 300; ++trial) {
    const std::size_t rows = 1 + (random() % 5);
    const std::size_t columns = 1 + (random() % 200);
    const int percent = std::array{0, 30, 50, 70, 95, 100}[trial % 6];
    const bool many_ties = random() % 2 == 0;
    const auto draw = [&] { return many_ties ? std::round(2 * normal(random)) : normal(random); };
    std::vector<float> values(rows * columns);
    std::ranges::generate(values, draw);
    std::vector<float> norms(columns);
    std::ranges::generate(norms, [&] { return std::abs(draw()); });
    std::vector<double> squares(columns);
    std::ranges::transform(norms, squares.begin(), [](double norm) { return norm * norm; });

    std::vector<float> expected = values;
    for (std::size_t row = 0; row < rows; ++row) {
      prune_by_sorting(std::span(expected).subspan(row * columns, columns), norms, percent);
    }
    StoredMatrix matrix = matrix_from(values, std::ssize(norms));
    EXPECT_EQ(prune_by_wanda(matrix, squares, percent / 100.0), std::ranges::count(expected, 0.0F));
    ASSERT_EQ(values_of(matrix), expected) << trial;

    expected = values;
    prune_by_sorting(expected, {1}, percent);
    matrix = matrix_from(values, std::ssize(norms));
    EXPECT_EQ(prune_by_magnitude({&matrix, 1}, percent / 100.0), std::ranges::count(expected, 0.0F));
    ASSERT_EQ(values_of(matrix), expected) << trial;
  }
}

TEST(MasksTest, ZerosGoBeforeTheWeightsOfADeadChannel) {
  StoredMatrix matrix = matrix_from({9, 0, 1, 0}, 4);
  EXPECT_EQ(prune_by_wanda(matrix, std::vector{0.0, 1.0, 1.0, 1.0}, 0.5), 2);
  EXPECT_THAT(values_of(matrix), ElementsAre(9, 0, 1, 0));
}

TEST(MasksTest, RiaTakesEmptyRowsAndColumnsAndSubnormalSums) {
  StoredMatrix matrix = matrix_from({0, 0, 0, 0, 0, 2e-45F, 4, 1, 0, 0, 1, 3}, 4);
  const std::vector<std::vector<double>> taps{{1, 1, 1, 1}};
  EXPECT_EQ(prune_by_ria({&matrix, 1}, taps, 0.75), 9);
  EXPECT_THAT(values_of(matrix), ElementsAre(0, 0, 0, 0, 0, 2e-45F, 4, 0, 0, 0, 0, 3));
}

TEST(MasksTest, APatternDropsZerosAndThenTheEarlierOfEqualWeights) {
  StoredMatrix matrix = matrix_from({1, -1, 1, 1, 5, 0, 0, 0, 3, 1, 2}, 11);
  EXPECT_EQ(prune_by_magnitude({&matrix, 1}, Pattern{.kept = 2, .group = 4}), 6);
  EXPECT_THAT(values_of(matrix), ElementsAre(0, 0, 1, 1, 5, 0, 0, 0, 3, 0, 2));
}

TEST(MasksTest, OrdersSubnormalsAndScoresThatOverflow) {
  StoredMatrix matrix = matrix_from({3e38F, 2e-45F, -4e-45F, 1}, 4);
  EXPECT_EQ(prune_by_wanda(matrix, std::vector{1e10, 1.0, 1.0, 1.0}, 0.25), 1);
  EXPECT_THAT(values_of(matrix), ElementsAre(3e38F, 0, -4e-45F, 1));
}

}  // namespace
}  // namespace halfweight
