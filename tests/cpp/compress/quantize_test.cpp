#include "halfweight/quantize.h"

#include <random>

#include "backend/devices.h"
#include "compress/calibration.h"
#include "compress/drift.h"
#include "compress/grid_search.h"
#include "compress/quantized_writer.h"
#include "support/errors.h"
#include "support/tensor_edits.h"
#include "support/tiny_model.h"

namespace halfweight {
namespace {

namespace fs = std::filesystem;
using format::LevelGrid;
using format::LevelType;
using test::error_of;
using testing::HasSubstr;

const std::vector<float> ones(128, 1);

double squared_error(const LevelGrid& grid, std::span<const float> weights) {
  double sum = 0;
  for (const float weight : weights) sum += std::pow(weight - grid.value(grid.nearest(weight)), 2);
  return sum;
}

TEST(GridSearchTest, BeatsTheGridThatSpansTheWeights) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, 0.02F);
  std::vector<float> weights(128);
  double searched = 0;
  double spanning = 0;
  for (int group = 0; group < 200; ++group) {
    std::ranges::generate(weights, [&] { return normal(random); });
    const auto [lowest, highest] = std::ranges::minmax(weights);
    const double ours = squared_error(search_grid(LevelType::kInt4, weights, ones, DType::kBFloat16), weights);
    const double plain =
        squared_error(LevelGrid::covering(LevelType::kInt4, false, lowest, highest, DType::kBFloat16), weights);
    EXPECT_LE(ours, 1.0001 * plain);
    searched += ours;
    spanning += plain;
  }
  EXPECT_LT(searched, 0.93 * spanning);
}

TEST(GridSearchTest, ClipsAWeightOnlyIfItsErrorCostsLittle) {
  const std::vector<float> weights = {8, 0.75F, -1.5F, 2.25F, 3.75F};
  EXPECT_EQ(search_grid(LevelType::kInt4, weights, std::vector<float>{0, 1, 1, 1, 1}, DType::kBFloat16).scale, -0.75F);
  EXPECT_EQ(search_grid(LevelType::kInt4, weights, std::vector<float>{99, 1, 1, 1, 1}, DType::kBFloat16).scale, -1);
}

TEST(GridSearchTest, AnyGroupGetsANonZeroScaleOfTheTypeAndALevelForZero) {
  const std::vector<std::vector<float>> groups = {{0, 0},       {1e-30F, -1e-40F},   {3, 4, 5},
                                                  {-3, -4, -5}, {0.01F, -10, 0.02F}, {65504, -65504}};
  for (const LevelType type : {LevelType::kInt4, LevelType::kFp8}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      for (const std::vector<float>& weights : groups) {
        const LevelGrid grid = search_grid(type, weights, ones, dtype);
        EXPECT_NE(grid.scale, 0);
        EXPECT_EQ(to_float(to_half(grid.scale, dtype), dtype), grid.scale);
        EXPECT_EQ(grid.value(grid.nearest(0)), 0);
        EXPECT_NEAR(grid.value(grid.nearest(weights[1])), weights[1], (0.1 * std::abs(weights[1])) + 1e-7);
      }
    }
  }
}

TEST(ChooseQuantizationTest, GroupsAreTheLargestThatDivideEveryWidth) {
  const auto group_size = [](int asked, const std::vector<int>& widths) {
    return choose_quantization(Values::kInt4, asked, widths).group_size;
  };
  EXPECT_EQ(group_size(0, {4096, 14336}), 128);
  EXPECT_EQ(group_size(0, {1536, 576}), 64);
  EXPECT_EQ(group_size(0, {96, 576}), 32);
  EXPECT_EQ(group_size(32, {4096}), 32);
  EXPECT_THAT(error_of([&] { group_size(128, {576}); }), HasSubstr("give 64"));
  EXPECT_THAT(error_of([&] { group_size(48, {96}); }), HasSubstr("--group-size is 48"));
  EXPECT_THAT(error_of([&] { group_size(0, {128, 344}); }), HasSubstr("344 columns"));
  EXPECT_THAT(error_of([&] { choose_quantization(Values::kFp8, 64, {}); }), HasSubstr("leave it out"));
  EXPECT_THAT(error_of([&] { choose_quantization(Values::kExact, 0, {}); }), HasSubstr("int4 and fp8"));
}

// The only cause of the drift is a change in the down matrix itself, so the correction must undo that change.
TEST(DriftTest, TheCorrectionUndoesAKnownError) {
  const test::TinySpec spec{.hidden_size = 72, .layers = 1, .ffn_size = 40};
  const Model source = test::tiny_model(spec);
  const Plan block = block_plans(source.plan).front();
  const MatrixId down = block.blocks.front().mlp.down;
  const auto changed = test::tiny_tensors(spec);
  std::vector<float>& weights = changed->values(block.matrices[down].parts.front().weight);
  const std::vector<float> before = weights;
  for (std::size_t i = 0; i < weights.size(); i += 7) weights[i] = 0.5F;

  Windows windows(40, std::vector<Token>(50));
  for (std::minstd_rand random(1); std::vector<Token>& window : windows) {
    std::ranges::generate(window, [&] { return random() % spec.vocab_size; });
  }
  Calibration calibration(source, windows, resolve_device(Device::kAuto), {}, /*follows_source=*/true);
  calibration.advance_source(block, *source.tensors, [] {});
  const auto hessian = calibration.workbench().make_hessian(spec.ffn_size);
  const auto drift = calibration.workbench().make_error_sums(spec.hidden_size, spec.ffn_size);
  const auto add = [&](const TapInput& input, std::span<const float> wanted, std::span<const float> actual) {
    hessian->add(input);
    drift->add(input, wanted, actual);
  };
  calibration.observe_drift(block, *changed, down, add, [] {});

  const std::vector<float> correction = drift_correction(calibration.workbench(), *hessian, *drift, 2000);
  ASSERT_EQ(correction.size(), weights.size());
  double error = 0;
  double left = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    error += std::pow(weights[i] - before[i], 2);
    left += std::pow(weights[i] + correction[i] - before[i], 2);
  }
  EXPECT_LT(left, 0.05 * error);  // The ridge leaves about a tenth of each weight's error.
}

class QuantizeTest : public testing::Test {
 protected:
  test::TempFolder root;
  fs::path model = root.path() / "model";
  fs::path output = root.path() / "output";
  QuantizeOptions options{.calibration = {.device = Device::kCpu, .samples = 2, .window = 32}};
};

TEST_F(QuantizeTest, EveryFamilyReadsBackNearItsSourceAndWithItsZeros) {
  for (const char* family : test::kFamilies) {
    for (const Values values : {Values::kInt4, Values::kFp8}) {
      test::write_tiny_checkpoint(model, {.family = family, .biases = true});
      options.values = values;
      const QuantizeReport report = quantize(model, output, options);
      EXPECT_EQ(report.group_size, values == Values::kInt4 ? 32 : 0);
      const Model before = open_model(model, DType::kAuto);
      const Model after = open_model(output, DType::kAuto);
      std::int64_t zeros = 0;
      for (const PlannedTensor& tensor : tensors_of(before.plan)) {
        const std::vector<float> source = before.tensors->read_vector(tensor.name);
        const std::vector<float> result = after.tensors->read_vector(tensor.name);
        if (tensor.role != TensorRole::kBlockMatrix) {
          EXPECT_EQ(result, source) << tensor.name;
          continue;
        }
        double error = 0;
        double size = 0;
        for (std::size_t i = 0; i < source.size(); ++i) {
          ASSERT_TRUE(source[i] != 0 || result[i] == 0) << tensor.name;
          error += std::pow(result[i] - source[i], 2);
          size += std::pow(source[i], 2);
        }
        EXPECT_LT(std::sqrt(error / size), values == Values::kInt4 ? 0.12 : 0.04) << tensor.name;
        zeros += std::ranges::count(result, 0.0F);
      }
      EXPECT_EQ(report.zeros, zeros);
      fs::remove_all(output);
    }
  }
}

TEST_F(QuantizeTest, CancellingAtAnyPointLeavesNothing) {
  test::write_tiny_checkpoint(model, {.layers = 1});
  options.calibration.windows = {{1, 5, 7}};
  int calls = 0;
  quantize(model, output, options, [&](auto&&...) { ++calls; });
  fs::remove_all(output);
  ASSERT_GT(calls, 10);
  for (int last = 1; last <= calls; ++last) {
    const Progress cancel = [left = last](auto&&...) mutable {
      if (--left == 0) throw Error("cancelled");
    };
    EXPECT_EQ(error_of([&] { quantize(model, output, options, cancel); }), "cancelled");
    EXPECT_EQ(std::distance(fs::directory_iterator(root.path()), {}), 1);
  }
}

}  // namespace
}  // namespace halfweight
