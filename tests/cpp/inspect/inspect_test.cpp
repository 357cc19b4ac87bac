#include "halfweight/inspect.h"

#include <gmock/gmock.h>

#include "backend/backend.h"
#include "halfweight/engine.h"
#include "support/tiny_model.h"

namespace halfweight {
namespace {

using testing::ElementsAre;

class InspectTest : public testing::Test {
 protected:
  ModelReport report(const test::TinySpec& spec, Format format = Format::kAuto) {
    test::write_tiny_checkpoint(folder.path(), spec);
    return inspect(folder.path(), {.format = format});
  }

  test::TempFolder folder;
  test::TinySpec wide{
      .hidden_size = 512, .layers = 1, .heads = 8, .kv_heads = 4, .head_dim = 64, .ffn_size = 512, .vocab_size = 256};
};

TEST_F(InspectTest, ListsMatricesAsTheEngineLoadsThem) {
  std::vector<std::string> lines;
  for (const MatrixReport& matrix : report(wide).matrices) {
    lines.push_back(text(matrix.name, " ", matrix.rows, "x", matrix.columns, " ", matrix.format));
  }
  EXPECT_THAT(lines, ElementsAre("embedding 256x512 table16", "layers.0.qkv 1024x512 bitmap12",
                                 "layers.0.attention_out 512x512 bitmap12", "layers.0.gate_up 1024x512 bitmap12",
                                 "layers.0.down 512x512 bitmap12", "head 256x512 dense12"));
}

TEST_F(InspectTest, NamesThePositionsAndProjectionsOfOpt) {
  const ModelReport opt = report({.family = "opt", .layers = 1, .extra_config = test::kLikeOpt350m});
  std::vector<std::string> lines;
  lines.reserve(opt.matrices.size());
  for (const MatrixReport& matrix : opt.matrices)
    lines.push_back(text(matrix.name, " ", matrix.rows, "x", matrix.columns));
  EXPECT_THAT(lines, ElementsAre("embedding 200x40", "positions 512x96", "project_in 96x40", "layers.0.qkv 288x96",
                                 "layers.0.attention_out 96x96", "layers.0.up 160x96", "layers.0.down 96x160",
                                 "project_out 40x96", "head 200x40"));
  EXPECT_EQ(opt.blocks.weights, (288 + 96 + 160 + 160) * 96);
}

TEST_F(InspectTest, BitsAWeightFollowTypeAndFormat) {
  const WeightSummary pruned = report(wide).blocks;
  EXPECT_NEAR(pruned.sparsity(), 0.5, 0.005);
  EXPECT_NEAR(pruned.bits_per_weight(), 7.2, 0.2);
  EXPECT_GE(report(wide, Format::kDense).blocks.bits_per_weight(), 12);
  wide.dtype = DType::kFloat16;
  EXPECT_NEAR(report(wide).blocks.bits_per_weight(), 9.2, 0.2);
}

TEST_F(InspectTest, SharesTheNonZerosAmongTheThreeLayers) {
  const ModelReport model = report(wide, Format::kThreeLayer);
  EXPECT_EQ(model.matrices[1].format, "three-layer");
  EXPECT_EQ(model.matrices.back().format, "dense12");
  const LayerCounts& layers = model.total.three_layer;
  EXPECT_EQ(layers.in_place + layers.slot_filled + layers.residual, model.blocks.nonzeros);
  EXPECT_NEAR(layers.share(layers.in_place), 13.0 / 16, 0.002);
  EXPECT_NEAR(layers.share(layers.residual), 0.009, 0.002);
  EXPECT_GT(layers.dummies, 0);

  const EngineOptions options{.device = Device::kCpu, .format = Format::kThreeLayer, .kv_cache_tokens = 16};
  const EngineInfo info = Engine(folder.path(), options).info();
  EXPECT_NEAR(static_cast<double>(model.cpu_bytes) / static_cast<double>(info.weight_bytes), 1, 0.01);
}

TEST_F(InspectTest, CountsOutliersExactly) {
  const auto tensors = test::tiny_tensors(wide);
  std::vector<float>& down = tensors->values("model.layers.0.mlp.down_proj.weight");
  for (std::size_t i = 0; i < down.size(); ++i) down[i] = i % 2 == 0 ? 0.5F : 0;
  down[1] = down[5001] = 1e-20F;
  test::write_tiny_checkpoint(folder.path(), wide, *tensors);
  const WeightSummary summary = inspect(folder.path()).matrices[4].summary;
  EXPECT_EQ(summary.nonzeros, (std::ssize(down) / 2) + 2);
  EXPECT_EQ(summary.residuals, 2);
}

TEST_F(InspectTest, PredictsTheMemoryOfTheCpuEngine) {
  for (const bool tied : {false, true}) {
    wide.tied_head = tied;
    const ModelReport predicted = report(wide);
    const EngineInfo info = Engine(folder.path(), {.device = Device::kCpu, .kv_cache_tokens = 16}).info();
    // Only the norms are left out.
    EXPECT_NEAR(static_cast<double>(predicted.cpu_bytes) / static_cast<double>(info.weight_bytes), 1, 0.01);
    EXPECT_EQ(predicted.kv_bytes_per_token, info.kv_bytes_per_token);
    EXPECT_EQ(predicted.dense_bytes, 2 * (predicted.total.weights - (tied ? 256 * 512 : 0)));
  }
}

TEST_F(InspectTest, CountsOnlyTheEndOfARequestInLayersWithAWindow) {
  constexpr int kContext = 4096;
  test::write_tiny_checkpoint(folder.path(), {.family = "gemma2", .max_positions = kContext, .window = 64});
  EngineOptions options{.device = Device::kCpu, .max_model_len = kContext, .max_num_seqs = 1};
  options.max_num_batched_tokens = 32;
  const ModelReport predicted = inspect(folder.path(), options);
  const EngineInfo info = Engine(folder.path(), options).info();
  EXPECT_NEAR(predicted.kv_cache_bytes, info.kv_cache_tokens * info.kv_bytes_per_token,
              kPageTokens * info.kv_bytes_per_token);
  EXPECT_LT(predicted.kv_cache_bytes, 0.55 * kContext * predicted.kv_bytes_per_token);

  options.kv_cache_tokens = 3200;  // That is less than the context, and yet holds it.
  EXPECT_EQ(inspect(folder.path(), options).kv_cache_bytes, 3200 * predicted.kv_bytes_per_token);
}

}  // namespace
}  // namespace halfweight
