#include "bench/synthetic/models.h"

#include <array>
#include <cmath>
#include <map>

#include "bench/synthetic/tensors.h"
#include "model/model.h"
#include "support/errors.h"

namespace halfweight {
namespace {

using test::error_of;
using testing::HasSubstr;

std::vector<Half> rows_of(const PlannedMatrix& linear, const TensorSource& tensors, int first, int count,
                          DType dtype = DType::kBFloat16) {
  std::vector<Half> values(static_cast<std::size_t>(count) * linear.columns);
  linear.read_rows(tensors, first, dtype, values);
  return values;
}

std::vector<Half> generate(int rows, int columns, double sparsity, DType dtype = DType::kBFloat16,
                           SyntheticMask mask = SyntheticMask::kWanda) {
  const SyntheticMatrix matrix = synthetic_matrix(rows, columns, sparsity, mask);
  return rows_of(matrix.planned, *matrix.tensors, 0, rows, dtype);
}

template <typename Predicate>
double share(const std::vector<Half>& values, Predicate predicate) {
  return static_cast<double>(std::ranges::count_if(values, predicate)) / static_cast<double>(values.size());
}

double zero_share(const std::vector<Half>& values) {
  return share(values, [](Half value) { return value == 0; });
}

TEST(SyntheticTest, PresetsHaveTheSizesOfTheirModels) {
  std::map<std::string, long> hundred_millions;
  for (const std::string& shape : synthetic_shapes()) {
    double weights = 0;
    for (const PlannedTensor& tensor : tensors_of(open_model(SyntheticModel{shape, 0}, DType::kAuto).plan)) {
      if (tensor.shape.size() == 2) weights += static_cast<double>(tensor.shape[0] * tensor.shape[1]);
    }
    hundred_millions[shape] = std::lround(weights / 1e8);
  }
  const std::map<std::string, long> published = {
      {"llama-2-7b", 67},  {"llama-3.1-8b", 80},   {"llama-3.1-70b", 706}, {"llama-3.2-1b", 12}, {"mistral-7b", 72},
      {"qwen2.5-7b", 76},  {"qwen3-8b", 82},       {"opt-6.7b", 67},       {"opt-30b", 300},     {"opt-66b", 657},
      {"chatglm2-6b", 62}, {"qwen3-30b-a3b", 305}, {"gemma-3-12b", 118}};
  EXPECT_EQ(hundred_millions, published);
}

TEST(SyntheticTest, OnlyBlockMatricesArePruned) {
  const Model model = open_model(SyntheticModel{"llama-2-7b", 0.7}, DType::kAuto);
  EXPECT_EQ(model.plan.dtype, DType::kFloat16);
  const auto zeros = [&](const PlannedMatrix& matrix) {
    return zero_share(rows_of(matrix, *model.tensors, 0, 256, DType::kFloat16));
  };
  EXPECT_EQ(zeros(model.plan.matrices.front()), 0);
  EXPECT_NEAR(zeros(model.plan.matrices[1]), 0.7, 2e-3);
  EXPECT_EQ(zeros(model.plan.matrices.back()), 0);
}

TEST(SyntheticTest, MeetsTheSparsityAskedFor) {
  for (const double sparsity : {0.3, 0.5, 0.7, 0.95})
    EXPECT_NEAR(zero_share(generate(4096, 1001, sparsity)), sparsity, 1e-3);
  EXPECT_EQ(zero_share(generate(512, 1001, 0)), 0);
  EXPECT_EQ(zero_share(generate(512, 1001, 1)), 1);
}

TEST(SyntheticTest, AnyRowsAreThoseOfTheWhole) {
  const std::vector<Half> whole = generate(40, 300, 0.5);
  const SyntheticMatrix matrix = synthetic_matrix(40, 300, 0.5);
  EXPECT_THAT(rows_of(matrix.planned, *matrix.tensors, 7, 3), testing::ElementsAreArray(whole.data() + 2100, 900));
}

TEST(SyntheticTest, ColumnsDifferInDensityAsAfterWanda) {
  const std::vector<Half> values = generate(1000, 512, 0.5);
  std::vector<int> kept(512);
  for (std::size_t i = 0; i < values.size(); ++i) kept[i % 512] += values[i] != 0 ? 1 : 0;
  EXPECT_LT(std::ranges::min(kept), 200);
  EXPECT_GT(std::ranges::max(kept), 750);
}

/// The shares of the groups of four with 0 to 4 non-zeros.
std::array<double, 5> group_shares(double sparsity, SyntheticMask mask) {
  const std::vector<Half> values = generate(1024, 1004, sparsity, DType::kFloat16, mask);
  std::array<double, 5> shares{};
  for (auto group = values.begin(); group != values.end(); group += 4) ++shares[4 - std::count(group, group + 4, 0)];
  for (double& each : shares) each /= static_cast<double>(values.size()) / 4;
  return shares;
}

TEST(SyntheticTest, MasksHaveTheirPatterns) {
  EXPECT_THAT(group_shares(0.5, SyntheticMask::kTwoFour), testing::ElementsAre(0, 0, 1, 0, 0));
  const std::array binomial{0.2401, 0.4116, 0.2646, 0.0756, 0.0081};
  EXPECT_THAT(group_shares(0.7, SyntheticMask::kIndependent), testing::Pointwise(testing::DoubleNear(0.006), binomial));

  const Model model = open_model(SyntheticModel{"opt-30b", 0.5, SyntheticMask::kTwoFour}, DType::kAuto);
  EXPECT_EQ(zero_share(rows_of(model.plan.matrices[model.plan.blocks[0].attention.qkv], *model.tensors, 0, 16)), 0.5);
  EXPECT_EQ(zero_share(rows_of(model.plan.matrices.back(), *model.tensors, 0, 16)), 0);
}

TEST(SyntheticTest, HasTheStatedShareOfTinyValues) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const Half limit = to_half(1e-6F, dtype);
    const auto is_tiny = [&](Half value) { return value != 0 && (value & 0x7FFF) < limit; };
    EXPECT_NEAR(share(generate(2048, 4096, 0.5, dtype), is_tiny), kTinyShareOfPruned,
                (0.2 * kTinyShareOfPruned) + 1e-6);
    EXPECT_NEAR(share(generate(2048, 4096, 0, dtype), is_tiny), kTinyShareOfDense, (0.2 * kTinyShareOfDense) + 1e-6);
  }
}

TEST(SyntheticTest, HardMasksHaveDensePatchesOrManyTinyValues) {
  const std::vector<Half> patchy = generate(2048, 4096, 0.5, DType::kBFloat16, SyntheticMask::kPatchy);
  int dense_runs = 0;
  for (auto run = patchy.begin(); run != patchy.end(); run += 128)
    dense_runs += std::count(run, run + 128, 0) == 0 ? 1 : 0;
  EXPECT_EQ(dense_runs % 64, 0);
  EXPECT_NEAR(dense_runs / 64.0, 10, 8);

  const auto is_tiny = [](Half value) { return value != 0 && (value & 0x7FFF) < to_half(1e-6F, DType::kBFloat16); };
  EXPECT_NEAR(share(generate(256, 4096, 0.5, DType::kBFloat16, SyntheticMask::kTiny), is_tiny), 0.015, 0.001);
}

TEST(SyntheticTest, RefusesWhatItCannotMake) {
  EXPECT_THAT(error_of([] { open_model(SyntheticModel{"llama-9"}, DType::kAuto); }), HasSubstr("llama-3.1-8b"));
  EXPECT_THAT(error_of([] { open_model(SyntheticModel{"qwen3-8b", 50}, DType::kAuto); }), HasSubstr("from 0 to 1"));
  EXPECT_THAT(error_of([] { synthetic_matrix(8, 8, NAN); }), HasSubstr("from 0 to 1"));
  EXPECT_THAT(error_of([] { synthetic_matrix(0, 8, 0.5); }), HasSubstr("0 x 8"));
  EXPECT_THAT(error_of([] { synthetic_matrix(8, 8, 0.7, SyntheticMask::kTwoFour); }), HasSubstr("2:4 mask is 0.5"));
  EXPECT_THAT(error_of([] { synthetic_mask("1:4"); }), HasSubstr("wanda, independent, 2:4"));
}

}  // namespace
}  // namespace halfweight
