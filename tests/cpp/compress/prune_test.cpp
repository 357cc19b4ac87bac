#include "halfweight/prune.h"

#include <numeric>
#include <set>

#include "backend/devices.h"
#include "compress/masks.h"
#include "compress/methods.h"
#include "compress/self_calibration.h"
#include "halfweight/engine.h"
#include "support/errors.h"
#include "support/tensor_edits.h"
#include "support/tiny_model.h"

namespace halfweight {
namespace {

namespace fs = std::filesystem;
using test::error_of;
using testing::AllOf;
using testing::Each;
using testing::HasSubstr;
using testing::SizeIs;

using Squares = std::vector<std::vector<double>>;

// For each of a dense block's matrices, the sum of squares of each input channel.
Squares measure_squares(Calibration& calibration, const Plan& block, const TensorSource& tensors) {
  std::vector<std::unique_ptr<Tap>> owned;
  std::vector<Tap*> taps(block.matrices.size());
  std::ranges::transform(block.matrices, taps.begin(), [&](const PlannedMatrix& matrix) {
    return owned.emplace_back(calibration.workbench().make_tap(matrix.columns)).get();
  });
  calibration.observe(block, tensors, taps, [] {});
  Squares squares(taps.size());
  std::ranges::transform(taps, squares.begin(), &Tap::squares);
  return squares;
}

Windows random_windows(std::initializer_list<int> lengths) {
  std::mt19937 random(1);
  Windows windows;
  for (const int length : lengths) {
    std::ranges::generate(windows.emplace_back(length), [&] { return static_cast<Token>(random() % 200); });
  }
  return windows;
}

class PruneTest : public testing::Test {
 protected:
  PruneTest() { test::write_tiny_checkpoint(model, {.sparsity = 0}); }

  std::string prune_error() {
    std::string error = error_of([&] { prune(model, output, options); });
    EXPECT_EQ(std::distance(fs::directory_iterator(root.path()), {}), 1) << "something was left behind";
    return error;
  }

  // Each block matrix is half zeros, by the row for Wanda, and all else has the source's bits.
  void expect_half_pruned(const PruneReport& report) {
    test::RawTensors expected = test::read_tensors(model);
    const test::RawTensors pruned = test::read_tensors(output);
    int matrices = 0;
    for (auto& [name, tensor] : expected) {
      if (tensor.shape.size() != 2 || name.find(".layers.") == std::string::npos) continue;
      ++matrices;
      const std::vector<float> values = test::floats_of(pruned.at(name));
      const std::int64_t group = options.method == PruneMethod::kWanda ? tensor.shape[1] : std::ssize(values);
      for (auto start = values.begin(); start != values.end(); start += group) {
        ASSERT_EQ(std::count(start, start + group, 0.0F), group / 2) << name;
      }
      for (std::size_t i = 0; i < tensor.bytes.size(); ++i) {
        if (values[i / tensor.type.bytes] == 0) tensor.bytes[i] = {};
      }
    }
    EXPECT_TRUE(pruned == expected);
    EXPECT_GE(matrices, 8);
    EXPECT_EQ(report.matrices, matrices);
    EXPECT_EQ(2 * report.zeros, report.weights);
    EXPECT_EQ(report.bytes, fs::file_size(output / kWeightsName));
  }

  test::TempFolder root;
  fs::path model = root.path() / "model";
  fs::path output = root.path() / "output";
  PruneOptions options{
      .method = PruneMethod::kWanda, .device = Device::kCpu, .calibration = random_windows({40, 1, 0, 23})};
};

TEST_F(PruneTest, EveryFamilyTypeAndMethodGivesAModelThatRuns) {
  for (const char* family : test::kFamilies) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      test::write_tiny_checkpoint(model, {.family = family, .dtype = dtype, .sparsity = 0, .biases = true});
      for (const PruneMethod method : {PruneMethod::kWanda, PruneMethod::kMagnitude}) {
        options.method = method;
        const PruneReport report = prune(model, output, options);
        expect_half_pruned(report);
        EXPECT_EQ(report.calibration_tokens, method == PruneMethod::kWanda ? 64 : 0);
        Engine engine(output, {.device = Device::kCpu, .kv_cache_tokens = 32});
        EXPECT_THAT(engine.generate({{1, 5}}, {.max_tokens = 3, .ignore_eos = true})[0].tokens, SizeIs(3));
        fs::remove_all(output);
      }
    }
  }
}

TEST_F(PruneTest, ProjectionsOfTheEmbeddingStayDense) {
  test::write_tiny_checkpoint(model, {.family = "opt", .sparsity = 0, .extra_config = test::kLikeOpt350m});
  expect_half_pruned(prune(model, output, options));
}

TEST_F(PruneTest, Float32WeightsKeepAllTheirBits) {
  test::RawTensors tensors = test::read_tensors(model);
  for (auto& [name, tensor] : tensors) {
    std::vector<float> values = test::floats_of(tensor);
    for (float& value : values) value *= 1.0001F;
    tensor = test::float32_tensor(tensor.shape, values);
  }
  tensors["steps"] = {*find_element_type("I64"), {}, std::vector(8, std::byte{0xFF})};
  test::write_tensors(model, tensors);
  expect_half_pruned(prune(model, output, options));
}

TEST_F(PruneTest, TheFirstTapIsTheNormedEmbedding) {
  const test::TinySpec spec{.max_positions = 2048};
  const Model tiny = test::tiny_model(spec);
  const Windows windows = random_windows({1100, 7});
  Calibration calibration(tiny, windows, Device::kCpu, {});
  const Squares taps = measure_squares(calibration, block_plans(tiny.plan)[0], *tiny.tensors);

  const std::vector<float> table = tiny.tensors->read_vector("model.embed_tokens.weight");
  const std::vector<float> gains = tiny.tensors->read_vector("model.layers.0.input_layernorm.weight");
  std::vector<double> expected(gains.size());
  for (const std::vector<Token>& window : windows) {
    for (const Token token : window) {
      const std::span<const float> row = std::span(table).subspan(token * gains.size(), gains.size());
      double mean_square = 1e-6;
      for (const double value : row) mean_square += value * value / spec.hidden_size;
      for (std::size_t i = 0; i < row.size(); ++i) expected[i] += std::pow(row[i] * gains[i], 2) / mean_square;
    }
  }
  for (std::size_t i = 0; i < expected.size(); ++i) EXPECT_NEAR(taps[0][i], expected[i], 0.01 * expected[i]);
}

// The last tap follows attention, which must see all of a window's earlier tokens and none of another window's.
TEST_F(PruneTest, WindowsDoNotMeetWhateverRunsTheyShare) {
  const Model tiny = test::tiny_model({.max_positions = 16384});
  const Plan block = block_plans(tiny.plan)[0];
  const Device device = resolve_device(Device::kAuto);
  Windows windows = random_windows({30, device == Device::kCpu ? 1100 : 8300, 1, 17, 500});
  windows.insert(windows.end(), 40, {7, 8});
  const auto last_tap = [&](const Windows& some) {
    Calibration calibration(tiny, some, device, {});
    return measure_squares(calibration, block, *tiny.tensors).back();
  };
  const std::vector<double> together = last_tap(windows);
  std::vector<double> apart(together.size());
  for (const std::vector<Token>& window : windows) {
    std::ranges::transform(last_tap({window}), apart, apart.begin(), std::plus{});
  }
  // A GPU rounds the sums of a long run to bfloat16, and not those of a short one.
  const double tolerance = device == Device::kCpu ? 0.002 : 0x1p-7;
  for (std::size_t i = 0; i < apart.size(); ++i) EXPECT_NEAR(together[i], apart[i], tolerance * apart[i]);
}

TEST_F(PruneTest, ProgressCountsThroughEachBlock) {
  options.calibration = random_windows({500, 500, 500});  // Two runs.
  std::set<std::int64_t> seen;
  prune(model, output, options, [&](std::string_view stage, std::int64_t done, std::int64_t total) {
    if (stage != "Pruning blocks") return;
    EXPECT_EQ(total, 10);
    seen.insert(done);
  });
  EXPECT_THAT(seen, testing::ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 10));
}

TEST_F(PruneTest, ABlockIsCalibratedOnThePrunedBlocksBeforeIt) {
  prune(model, output, options);
  const Model dense = open_model(model, DType::kAuto);
  const Checkpoint checkpoint(model);
  const std::vector<Plan> blocks = block_plans(dense.plan);
  const auto last_matrix_after = [&](const TensorSource& first_block) {
    Calibration calibration(dense, options.calibration, Device::kCpu, {});
    calibration.advance(blocks[0], first_block, [] {});
    BlockWeights weights(blocks[1], checkpoint);
    prune_by_wanda(weights.matrices().back(), measure_squares(calibration, blocks[1], *dense.tensors).back(), 0.5);
    return weights.matrices().back().bytes;
  };
  const std::vector<std::byte> written = test::read_tensors(output).at("model.layers.1.mlp.down_proj.weight").bytes;
  EXPECT_TRUE(written == last_matrix_after(Checkpoint(output)));
  EXPECT_FALSE(written == last_matrix_after(*dense.tensors));
}

TEST_F(PruneTest, ExpertsComeOutTheSameHoweverManyPassesTheirHessiansNeed) {
  const fs::path folder = model.parent_path() / "mixture";
  test::write_tiny_checkpoint(folder, {.family = "gpt_oss", .layers = 1});
  const auto [mixture, checkpoint, decoder] = open_checkpoint(folder, DType::kAuto);
  const Plan block = block_plans(mixture.plan).front();
  Calibration calibration(mixture, random_windows({50, 60}), resolve_device(Device::kAuto), {});
  const auto pruned = [&, &checkpoint = checkpoint](std::int64_t hessian_bytes) {
    BlockWeights weights(block, *checkpoint);
    int steps = 0;
    const BlockResult result =
        pruning_method(PruneMethod::kAdmm, 0.5)({&weights, &calibration, hessian_bytes, [&] { ++steps; }, [] {}});
    EXPECT_EQ(steps, calibration.batches());
    EXPECT_EQ(std::reduce(result.expert_tokens.begin(), result.expert_tokens.end()),
              calibration.tokens() * block.blocks[0].mlp.router->chosen);
    std::vector<std::vector<std::byte>> bytes;
    for (const StoredMatrix& matrix : weights.matrices()) bytes.push_back(matrix.bytes);
    return bytes;
  };
  EXPECT_TRUE(pruned(0) == pruned(1 << 30));
}

TEST_F(PruneTest, TheModelFillsItsOwnWindowsAcrossEndsOfText) {
  test::write_tiny_checkpoint(model, {.sparsity = 0, .extra_config = R"("eos_token_id": [2, 3, 4, 5, 6, 7, 8, 9])"});
  const Model source = open_model(model, DType::kAuto);
  options = {.method = PruneMethod::kWanda, .device = Device::kCpu, .samples = 6, .window = 64, .token_count = 50};
  const Windows windows = write_calibration(model, source, Device::kCpu, options.calibration_options(), {});
  EXPECT_THAT(windows, Each(AllOf(SizeIs(64), Each(testing::Lt(50)))));
  EXPECT_THAT(std::set(windows.begin(), windows.end()), SizeIs(6));
  int restarts = 0;
  for (const std::vector<Token>& window : windows) {
    // A document is the start token, any opening token, and text up to an end token.
    for (auto at = window.begin(); window.end() - at > 2; ++restarts) {
      EXPECT_EQ(*at, 1);
      at = std::find_if(at + 2, window.end() - 1, [](Token token) { return token >= 2 && token <= 9; }) + 1;
    }
  }
  EXPECT_GT(restarts, 12);

  EXPECT_EQ(write_calibration(model, source, Device::kCpu, options.calibration_options(), {}), windows);
  options.seed = 1;
  EXPECT_NE(write_calibration(model, source, Device::kCpu, options.calibration_options(), {}), windows);
  const PruneReport report = prune(model, output, options);
  expect_half_pruned(report);
  EXPECT_EQ(report.calibration_tokens, 6 * 64);
}

TEST_F(PruneTest, CancellingAtAnyPointLeavesNothing) {
  options = {.method = PruneMethod::kWanda, .device = Device::kCpu, .samples = 1, .window = 4};
  int calls = 0;
  prune(model, output, options, [&](auto&&...) { ++calls; });
  fs::remove_all(output);
  ASSERT_GT(calls, 10);
  for (int last = 1; last <= calls; ++last) {
    int left = last;
    const Progress cancel = [&](auto&&...) {
      if (--left == 0) throw Error("cancelled");
    };
    EXPECT_EQ(error_of([&] { prune(model, output, options, cancel); }), "cancelled");
    EXPECT_EQ(std::distance(fs::directory_iterator(root.path()), {}), 1);
  }
}

TEST_F(PruneTest, RefusesBadOptions) {
  EXPECT_THAT(error_of([&] { prune(model, model, options); }), HasSubstr("already exists"));
  options.calibration = {{1, 200}};
  EXPECT_THAT(prune_error(), HasSubstr("token id 200"));
  options.calibration = random_windows({513});
  EXPECT_THAT(prune_error(), HasSubstr("513 tokens"));
  options.calibration = random_windows({0});
  EXPECT_THAT(prune_error(), HasSubstr("no token"));
  options = {.device = Device::kCpu, .window = 513};
  EXPECT_THAT(prune_error(), HasSubstr("window is 513"));
  options = {.device = Device::kCpu, .samples = 1 << 30};
  EXPECT_THAT(prune_error(), HasSubstr("past the limit"));
  options.sparsity = 50;
  EXPECT_THAT(prune_error(), HasSubstr("sparsity of 50"));
}

TEST_F(PruneTest, RefusesANonFiniteWeightWhereverItIs) {
  options.method = PruneMethod::kMagnitude;
  for (const char* name : {"lm_head.weight", "model.norm.weight", "model.layers.1.mlp.down_proj.weight"}) {
    const auto tensors = test::tiny_tensors({});
    tensors->values(name).back() = NAN;
    test::write_tiny_checkpoint(model, {}, *tensors);
    EXPECT_THAT(prune_error(), AllOf(HasSubstr(name), HasSubstr("NaN")));
  }
}

TEST_F(PruneTest, RefusesActivationsThatOverflow) {
  const test::TinySpec spec{.dtype = DType::kFloat16};
  const auto tensors = test::tiny_tensors(spec);
  std::ranges::fill(tensors->values("model.layers.0.input_layernorm.weight"), 60000.0F);
  test::write_tiny_checkpoint(model, spec, *tensors);
  EXPECT_THAT(prune_error(), HasSubstr("--dtype bfloat16"));
  options.method = PruneMethod::kAdmm;
  EXPECT_THAT(prune_error(), HasSubstr("--dtype bfloat16"));
}

}  // namespace
}  // namespace halfweight
