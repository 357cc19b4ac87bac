#include "compress/masks.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "backend/devices.h"
#include "compress/admm.h"
#include "compress/sparsegpt.h"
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
    const std::size_t rows = 1 + (random() % (trial % 10 == 0 ? 150 : 5));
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
    EXPECT_EQ(prune_by_magnitude(matrix, percent / 100.0), std::ranges::count(expected, 0.0F));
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
  EXPECT_EQ(prune_by_ria(matrix, std::vector(4, 1.0), 0.75), 9);
  EXPECT_THAT(values_of(matrix), ElementsAre(0, 0, 0, 0, 0, 2e-45F, 4, 0, 0, 0, 0, 3));
}

TEST(MasksTest, APatternDropsZerosAndThenTheEarlierOfEqualWeights) {
  StoredMatrix matrix = matrix_from({1, -1, 1, 1, 5, 0, 0, 0, 3, 1, 2}, 11);
  EXPECT_EQ(prune_by_magnitude(matrix, Pattern{.kept = 2, .group = 4}), 6);
  EXPECT_THAT(values_of(matrix), ElementsAre(0, 0, 1, 1, 5, 0, 0, 0, 3, 0, 2));
}

TEST(MasksTest, OrdersSubnormalsAndScoresThatOverflow) {
  StoredMatrix matrix = matrix_from({3e38F, 2e-45F, -4e-45F, 1}, 4);
  EXPECT_EQ(prune_by_wanda(matrix, std::vector{1e10, 1.0, 1.0, 1.0}, 0.25), 1);
  EXPECT_THAT(values_of(matrix), ElementsAre(3e38F, 0, -4e-45F, 1));
}

// A Hessian with the given diagonal that is indefinite the first `failures` times.
struct Indefinite : pruning::Hessian {
  void add_sums(const Hessian& /*other*/, float /*weight*/) override {}
  void add_to_diagonal(float /*term*/) override {}
  void reorder(std::span<const std::int32_t> /*order*/) override {}
  void add(const TapInput& /*input*/) override {}
  [[nodiscard]] std::vector<double> diagonal() const override { return {2, 0, 10}; }
  bool factorize(float scale, std::span<const float> diagonal) override {
    scales.push_back(scale);
    firsts.push_back(diagonal[0]);
    return failures-- == 0;
  }
  void invert() override {}
  std::unique_ptr<pruning::SweepSolver> make_sweep_solver(std::span<float> /*weights*/) override { return nullptr; }
  std::unique_ptr<pruning::AdmmSolver> make_admm_solver(std::span<float> /*weights*/,
                                                        std::span<const float> /*norms*/) override {
    return nullptr;
  }

  int failures = 0;
  std::vector<float> scales;
  std::vector<float> firsts;
};

TEST(SparseGptTest, AFailedFactorizationIsDampedFurtherAndAtLastLeftUncoupled) {
  Indefinite hessian;
  EXPECT_FALSE(factorize_for_sparsegpt(hessian).overdamped);
  hessian.failures = 3;
  EXPECT_TRUE(factorize_for_sparsegpt(hessian).overdamped);
  EXPECT_THAT(hessian.firsts, ElementsAre(0.51F, 0.51F, 0.6F, 1.5F, 0.51F));
  EXPECT_THAT(hessian.scales, ElementsAre(0.25F, 0.25F, 0.25F, 0.25F, 0));
}

// Of a single token, on the CPU.
std::unique_ptr<pruning::Hessian> hessian_of(const std::vector<float>& token) {
  static const auto workbench = pruning::make_workbench(Device::kCpu);
  auto hessian = workbench->make_hessian(static_cast<int>(token.size()));
  hessian->add(CpuTapInput{.values = token.data(), .tokens = 1});
  return hessian;
}

TEST(SparseGptTest, AnIndefiniteHessianKeepsItsSums) {
  const auto hessian = hessian_of({1, 2});
  EXPECT_FALSE(hessian->factorize(1, std::vector{1.0F, 1.0F}));
  EXPECT_THAT(hessian->squares(), ElementsAre(1, 4));
}

std::int64_t prune_with(PruneMethod method, pruning::Hessian& hessian, StoredMatrix& matrix, Sparsity sparsity) {
  return method == PruneMethod::kAdmm ? prune_by_admm(matrix, invert_for_admm(hessian), sparsity, [] {})
                                      : prune_by_sparsegpt(matrix, factorize_for_sparsegpt(hessian), sparsity, [] {});
}

// What the second of two weights becomes when the first is dropped, and their channels are the same.
float second_after(PruneMethod method, ElementType type, float first, float second) {
  StoredMatrix matrix = matrix_from({first, second}, 2);
  if (type == kStoredFloat16) {
    const std::array narrow{to_half(first, DType::kFloat16), to_half(second, DType::kFloat16)};
    const auto bytes = std::as_bytes(std::span(narrow));
    matrix = {.info = {"w", type, {1, 2}}, .bytes = {bytes.begin(), bytes.end()}};
  }
  EXPECT_EQ(prune_with(method, *hessian_of({1, 1}), matrix, 0.5), 1);
  return values_of(matrix)[1];
}

TEST(ReconstructionTest, AWeightTakesOnADroppedOneOfTheSameChannelLessTheDamping) {
  EXPECT_NEAR(second_after(PruneMethod::kSparseGpt, kStoredFloat32, 1.01F, 2), 3, 1e-4);
  StoredMatrix matrix =
      matrix_from({0.12F, 2, 100, 100}, 2);  // The share comes to one weight from the third iteration on.
  EXPECT_EQ(prune_with(PruneMethod::kAdmm, *hessian_of({1, 1}), matrix, 0.49), 1);
  EXPECT_THAT(values_of(matrix), ElementsAre(0, testing::FloatNear(2.1F, 0.005F), 100, 100));
}

TEST(ReconstructionTest, KeptWeightsAreFiniteAndNotZeroInTheirType) {
  for (const PruneMethod method : {PruneMethod::kSparseGpt, PruneMethod::kAdmm}) {
    EXPECT_EQ(second_after(method, kStoredFloat32, 1e37F, 3.4e38F), 3.4e38F);
    EXPECT_EQ(second_after(method, kStoredFloat16, 60000, 60000), 65504);
    EXPECT_EQ(second_after(method, kStoredFloat16, -0x1p-24F, 0x1p-24F), 0x1p-24F);
  }
}

// Equal weights of channels that were never active have equal scores, so the selection goes down to their positions.
// It runs on the GPU if there is one.
TEST(ReconstructionTest, TheCountOfZerosIsExactAmongEqualScores) {
  constexpr int kColumns = 301;
  constexpr std::int64_t kWeights = std::int64_t{233} * kColumns;
  const auto workbench = pruning::make_workbench(resolve_device(Device::kAuto));
  for (const PruneMethod method : {PruneMethod::kSparseGpt, PruneMethod::kAdmm}) {
    for (const int percent : {0, 30, 50, 95, 100}) {
      StoredMatrix matrix = matrix_from(std::vector<float>(kWeights, 1), kColumns);
      EXPECT_EQ(prune_with(method, *workbench->make_hessian(kColumns), matrix, percent / 100.0),
                kWeights * percent / 100);
      EXPECT_EQ(std::ranges::count(values_of(matrix), 0.0F), kWeights * percent / 100);
    }
  }
}

}  // namespace
}  // namespace halfweight
