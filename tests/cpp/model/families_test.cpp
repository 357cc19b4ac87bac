// The families whose blocks and names are not Llama's.
#include "support/errors.h"
#include "support/tensor_edits.h"
#include "support/tiny_model.h"

namespace halfweight {
namespace {

using test::error_of;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

std::vector<std::string> norms_of(const Plan& plan) {
  std::vector<std::string> norms;
  const auto add = [&](NormId id) {
    norms.push_back(text(plan.norms[id].weight, plan.norms[id].replaces_residual ? " replaces" : ""));
  };
  for (const Block& block : plan.blocks) add(block.attention.norm), add(block.mlp.norm);
  add(plan.head->norm);
  return norms;
}

std::vector<std::string> names_of(const Plan& plan) {
  std::vector<std::string> names(plan.matrices.size());
  std::ranges::transform(plan.matrices, names.begin(), &PlannedMatrix::name);
  return names;
}

TEST(OptTest, APostNormGoesWithTheNextOperation) {
  const Plan plan = test::tiny_plan({.family = "opt", .extra_config = test::kLikeOpt350m});
  EXPECT_THAT(norms_of(plan), ElementsAre("", "model.decoder.layers.0.self_attn_layer_norm.weight replaces",
                                          "model.decoder.layers.0.final_layer_norm.weight replaces",
                                          "model.decoder.layers.1.self_attn_layer_norm.weight replaces",
                                          "model.decoder.layers.1.final_layer_norm.weight"));
}

TEST(OptTest, ProjectionsBelongToNoBlock) {
  const Plan plan = test::tiny_plan({.family = "opt", .extra_config = test::kLikeOpt350m});
  EXPECT_EQ(std::ranges::count(tensors_of(plan), TensorRole::kBlockMatrix, &PlannedTensor::role), 12);
  const std::vector<Plan> blocks = block_plans(plan);
  ASSERT_EQ(blocks.size(), 2);
  EXPECT_THAT(names_of(embedding_plan(plan)), ElementsAre("embedding", "positions", "project_in"));
  EXPECT_THAT(names_of(blocks[1]),
              ElementsAre("layers.1.qkv", "layers.1.attention_out", "layers.1.up", "layers.1.down"));
  EXPECT_EQ(plan.matrices[plan.head->projection.value()].name, "project_out");
}

TEST(OptTest, NamesMayLackTheirPrefix) {
  const test::TempFolder folder;
  test::write_tiny_checkpoint(folder.path(), {.family = "opt", .tied_head = true, .extra_config = test::kLikeOpt350m});
  test::RawTensors bare;
  for (const auto& [name, tensor] : test::read_tensors(folder.path())) bare[name.substr(name.find('.') + 1)] = tensor;
  bare["decoder.version"] = test::float32_tensor({1}, {3});
  test::write_tensors(folder.path(), bare);
  const Model model = open_model(folder.path(), DType::kAuto);
  EXPECT_EQ(model.plan.matrices.back().parts[0].weight, "decoder.embed_tokens.weight");
  EXPECT_THAT(model.notices, IsEmpty());

  bare["decoder.final_layer_norm.weight"] = bare.at("decoder.layers.0.final_layer_norm.weight");
  test::write_tensors(folder.path(), bare);
  EXPECT_THAT(error_of([&] { open_model(folder.path(), DType::kAuto); }), HasSubstr("decoder.final_layer_norm"));
}

TEST(ChatGlmTest, PartsAreRowsOfFusedTensors) {
  const test::TinySpec spec{.family = "chatglm"};
  const Plan plan = test::tiny_plan(spec);
  const auto tensors = test::tiny_tensors(spec);
  const PlannedMatrix& qkv = plan.matrices[plan.blocks[0].attention.qkv];
  ASSERT_EQ(qkv.parts.size(), 3);
  EXPECT_EQ(qkv.parts[2].first_row, (spec.heads + spec.kv_heads) * spec.head_dim);

  std::vector<Half> stacked(static_cast<std::size_t>(qkv.rows()) * qkv.columns);
  std::vector<Half> stored = stacked;
  qkv.read_rows(*tensors, 0, spec.dtype, stacked);
  tensors->read_rows(qkv.parts[0].weight, 0, spec.dtype, stored);
  EXPECT_EQ(stacked, stored);
  EXPECT_EQ(qkv.read_bias(*tensors), tensors->values(qkv.parts[0].bias));
}

TEST(FamiliesTest, RefuseByNameWhatTheyDoNotImplement) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"opt", R"("activation_function": "gelu")", "gelu"},
      {"opt", R"("layer_norm_elementwise_affine": false)", "layer_norm_elementwise_affine"},
      {"opt", R"("num_attention_heads": 5)", "must divide"},
      {"opt", R"("architectures": ["OPTForQuestionAnswering"])", "QuestionAnswering"},
      {"chatglm", R"("position_encoding_2d": true)", "first ChatGLM"},
      {"chatglm", R"("quantization_bit": 4)", "quantized"},
      {"chatglm", R"("pre_seq_len": 128)", "pre_seq_len"},
      {"chatglm", R"("rope_ratio": 16)", "rope_ratio"},
      {"chatglm", R"("rmsnorm": false)", "rmsnorm"},
      {"chatglm", R"("multi_query_attention": false)", "multi_query_attention"},
      {"chatglm", R"("apply_residual_connection_post_layernorm": true)", "apply_residual"},
      {"chatglm", R"("kv_channels": 6)", "kv_channels"},
  };
  for (const auto& each : cases) {
    EXPECT_THAT(error_of([&] { test::tiny_plan({.family = each[0], .extra_config = each[1]}); }), HasSubstr(each[2]));
  }
}

}  // namespace
}  // namespace halfweight
