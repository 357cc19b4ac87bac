#include "support/errors.h"
#include "support/tiny_model.h"

namespace halfweight {
namespace {

using test::error_of;
using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;

// A config with the required keys and `more`.
Decoder describe(const std::string& family, const std::string& more = "") {
  return describe_decoder(JsonObject::parse(
      text(R"({"model_type": ")", family, R"(", "hidden_size": 384, "num_attention_heads": 32, "num_hidden_layers": 3,
           "intermediate_size": 64, "vocab_size": 100, "max_position_embeddings": 512)",
           more.empty() ? "" : ",", more, "}"),
      "config.json"));
}

std::vector<int> windows_of(const Decoder& decoder) {
  std::vector<int> windows(decoder.layers.size());
  std::ranges::transform(decoder.layers, windows.begin(), &Layer::window);
  return windows;
}

void expect_rope(const std::string& scaling, const Rope& expected) {
  for (const std::string& spelling :
       {R"("rope_theta": 500, "rope_scaling": {"type": )" + scaling + "}",
        R"("rope_theta": 500, "rope_scaling": {"rope_type": )" + scaling + "}",
        R"("rope_scaling": null, "rope_parameters": {"rope_theta": 500, "rope_type": )" + scaling + "}",
        R"("rope_parameters": {"rope_theta": 500}, "rope_scaling": {"type": )" + scaling + "}"}) {
    const Rope rope = describe("llama", spelling).ropes.front();
    EXPECT_THAT(rope.frequencies, Pointwise(FloatNear(1e-7F), expected.frequencies)) << spelling;
    EXPECT_FLOAT_EQ(rope.scale, expected.scale) << spelling;
  }
}

TEST(ConfigTest, AbsentKeysMeanWhatTheyDoInTransformers) {
  EXPECT_EQ(describe("llama").kv_heads, 32);
  EXPECT_EQ(describe("llama").head_dim, 12);
  EXPECT_EQ(describe("llama", R"("head_dim": 100)").head_dim, 100);
  EXPECT_EQ(describe("mistral").kv_heads, 8);
  EXPECT_EQ(describe("mistral", R"("num_key_value_heads": null)").kv_heads, 32);
  EXPECT_EQ(describe("qwen3").head_dim, 128);
  EXPECT_FALSE(describe("qwen2").tied_head);
}

TEST(ConfigTest, EachFamilyHasItsOwnTensors) {
  const auto in_first_block = [](const std::string& family, TensorRole role) {
    const Decoder decoder = describe(family, R"("attention_bias": true, "mlp_bias": true)");
    return std::ranges::count(tensors_of(block_plans(make_plan(decoder, DType::kBFloat16)).front()), role,
                              &PlannedTensor::role);
  };
  EXPECT_EQ(in_first_block("llama", TensorRole::kBias), 7);
  EXPECT_EQ(in_first_block("mistral", TensorRole::kBias), 0);
  EXPECT_EQ(in_first_block("qwen2", TensorRole::kBias), 3);
  EXPECT_EQ(in_first_block("qwen3", TensorRole::kBias), 4);
  EXPECT_EQ(in_first_block("qwen2", TensorRole::kNorm), 2);
  EXPECT_EQ(in_first_block("qwen3", TensorRole::kNorm), 4);
}

TEST(ConfigTest, SlidingWindows) {
  EXPECT_THAT(windows_of(describe("mistral")), Each(4096));
  EXPECT_THAT(windows_of(describe("mistral", R"("sliding_window": null)")), Each(0));
  const std::string window = R"("sliding_window": 9, "max_window_layers": 1)";
  const std::string in_use = window + R"(, "use_sliding_window": true)";
  const std::string types = R"(, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"])";
  for (const char* family : {"qwen2", "qwen3"}) {
    EXPECT_THAT(windows_of(describe(family, window)), Each(0));
    EXPECT_THAT(windows_of(describe(family, in_use)), ElementsAre(0, 9, 9));
    EXPECT_THAT(windows_of(describe(family, in_use + types)), ElementsAre(9, 0, 9));
    EXPECT_THAT(error_of([&] { describe(family, window + types); }), HasSubstr("no sliding_window is in use"));
  }
  EXPECT_THAT(windows_of(describe("mistral", window + types)), ElementsAre(9, 0, 9));
}

TEST(ConfigTest, PlainAndLinearRopeInEverySpelling) {
  Rope rope;
  for (int i = 0; i < 6; ++i) rope.frequencies.push_back(static_cast<float>(std::pow(500, -i / 6.0)));
  expect_rope(R"("default")", rope);
  for (float& frequency : rope.frequencies) frequency /= 4;
  expect_rope(R"("linear", "factor": 4)", rope);
}

// The expected values are those of transformers 5.
TEST(ConfigTest, Llama3AndYarnRopeInEverySpelling) {
  expect_rope(R"("llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
                 "original_max_position_embeddings": 128)",
              {{1, 0.35495368F, 0.073321261F, 0.0055901702F, 0.0019842512F, 0.00070431741F}, 1});
  expect_rope(R"("yarn", "factor": 4)",
              {{1, 0.30171061F, 0.088194475F, 0.024596749F, 0.0063496036F, 0.0014086348F}, 1.1386294F});
  expect_rope(R"("yarn", "factor": 4, "truncate": false, "beta_fast": 16, "beta_slow": 2, "mscale": 2,
                 "mscale_all_dim": 1)",
              {{1, 0.35495368F, 0.10583051F, 0.020858172F, 0.0039685024F, 0.0014086348F}, 1.1217511F});
}

TEST(ConfigTest, YarnsAttnFactorIsPassedOverAsInTransformersWithANotice) {
  const Decoder decoder = describe("qwen3", R"("rope_scaling": {"type": "yarn", "factor": 4, "attn_factor": 0.5})");
  EXPECT_FLOAT_EQ(decoder.ropes.front().scale, 1.1386294F);
  EXPECT_THAT(decoder.notices, ElementsAre(HasSubstr(R"("attention_factor": 0.56931)")));
}

TEST(ConfigTest, YarnExtendsTheContextOnce) {
  const std::string yarn = R"("rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": )";
  EXPECT_EQ(describe("qwen2", yarn + "512}").max_positions, 2048);
  EXPECT_EQ(describe("qwen2", yarn + "128}").max_positions, 512);
}

TEST(ConfigTest, RefusesByNameWhatItDoesNotImplement) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("model_type": "falcon")", "halfweight distill"},
      {R"("model_type": null)", "model_type"},
      {R"("architectures": ["LlamaForSequenceClassification"])", "SequenceClassification"},
      {R"("hidden_act": "gelu")", "gelu"},
      {R"("is_causal": false)", "is_causal"},
      {R"("rope_interleaved": true)", "rope_interleaved"},
      {R"("attn_logit_softcapping": 50.0)", "attn_logit_softcapping"},
      {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"("rope_scaling": {"type": "mrope", "factor": 2})", "mrope"},
      {R"("rope_scaling": {"type": "linear"})", "rope_scaling.factor"},
      {R"("rope_parameters": {"full_attention": {"rope_theta": 5}})", "full_attention"},
      {R"("rope_theta": 0)", "rope_theta"},
      {R"("sliding_window": 8)", "sliding_window"},
      {R"("layer_types": ["full_attention", "full_attention", "linear_attention"])", "linear_attention"},
      {R"("layer_types": ["full_attention"])", "3 layers"},
      {R"("head_dim": 33)", "33 channels"},
      {R"("head_dim": 258)", "258 channels"},
      {R"("num_key_value_heads": 5)", "must divide"},
      {R"("num_hidden_layers": 0)", "num_hidden_layers"},
      {R"("vocab_size": 4294967396)", "4294967396"},
  };
  for (const auto& each : cases) EXPECT_THAT(error_of([&] { describe("llama", each.first); }), HasSubstr(each.second));
}

TEST(ConfigTest, RefusesByNameWhatOneFamilyCannotHave) {
  const std::string longrope = R"("rope_scaling": {"type": "longrope", "short_factor": [1, 1, 1, 1, 1, 1], )";
  const std::vector<std::array<std::string, 3>> cases = {
      {"gemma2", R"("hidden_activation": "gelu")", "hidden_activation"},
      {"gemma2", R"("final_logit_softcapping": -1)", "final_logit_softcapping"},
      {"gemma3_text", R"("attn_logit_softcapping": 50)", "attn_logit_softcapping"},
      {"gemma3_text", R"("use_bidirectional_attention": true)", "use_bidirectional_attention"},
      {"gemma3_text", R"("rope_parameters": {"rope_theta": 5})", "rope_parameters.rope_theta"},
      {"gemma3_text", R"("rope_scaling": {"type": "dynamic", "factor": 2})", "rope_scaling"},
      {"mistral3", R"("text_config": {"model_type": "falcon"})", "text_config.model_type"},
      {"mistral", R"("rope_parameters": {"llama_4_scaling_beta": 0.1})", "llama_4_scaling_beta"},
      {"phi3", R"("partial_rotary_factor": 0.25)", "pairs of a head's 12 channels"},
      {"phi3", longrope + R"("long_factor": [1, 2]})", "6 numbers"},
      {"phi3", longrope + R"("long_factor": [1, 1, 1, 1, 1, 0]})", "above zero"},
      {"granite", R"("residual_multiplier": 1e-30)", "residual_multiplier"},
      {"smollm3", R"("no_rope_layers": [1, 0])", "3 layers"},
      {"gpt_oss", R"("swiglu_limit": 10)", "swiglu_limit"},
      {"mixtral", R"("num_local_experts": 1)", R"("num_experts_per_tok" is missing and so 2)"},
      {"mixtral", R"("num_local_experts": 1025)", "num_local_experts"},
      {"mixtral", R"("num_local_experts": 1024, "intermediate_size": 262144)", "more rows"},
      {"mixtral", R"("num_local_experts": 1024, "num_hidden_layers": 1024)", "more experts in all"},
  };
  for (const auto& each : cases) EXPECT_THAT(error_of([&] { describe(each[0], each[1]); }), HasSubstr(each[2]));
}

// The release states only these settings, and leaves the rest to transformers' defaults.
TEST(ConfigTest, Gemma3With4BillionWeights) {
  const Decoder decoder = describe_decoder(JsonObject::parse(
      R"({"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "text_config": {
          "model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34,
          "rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}})",
      "config.json"));
  EXPECT_THAT(
      (std::array{decoder.heads, decoder.kv_heads, decoder.head_dim, decoder.vocab_size, decoder.max_positions}),
      ElementsAre(8, 4, 256, 262208, 131072));
  EXPECT_TRUE(decoder.tied_head);
  for (int layer = 0; const Layer& each : decoder.layers) {
    const bool is_full = ++layer % 6 == 0;
    EXPECT_EQ(each.window, is_full ? 0 : 1024);
    EXPECT_FLOAT_EQ(decoder.ropes[each.rope].frequencies[64], is_full ? 1e-3F / 8 : 1e-2F);
  }
}

TEST(ConfigTest, RefusesRotationsThatOverflowAtALaterPosition) {
  const auto error = [](const std::string& more) { return error_of([&] { describe("llama", more); }); };
  EXPECT_THAT(error(R"("rope_scaling": {"type": "linear", "factor": 1e-37})"), HasSubstr(R"("rope_scaling" is {)"));
  EXPECT_THAT(error(R"("head_dim": 256, "rope_theta": 1e-37)"), HasSubstr(R"("rope_theta" is 1e-37)"));
  EXPECT_THAT(error(R"("head_dim": 256, "rope_parameters": {"rope_theta": 1e-37})"),
              HasSubstr(R"("rope_parameters.rope_theta" is 1e-37)"));
}

TEST(ConfigTest, AMutatedConfigIsRefusedOrGivesASoundPlan) {
  std::mt19937 random(1);
  int accepted = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    const std::string valid = test::tiny_config(
        {.family = test::kAllFamilies[trial % test::kAllFamilies.size()],
         .extra_config = R"("rope_theta": 10, "rope_scaling": {"type": "yarn", "factor": 4.0, "beta_fast": 32})"});
    error_of([&] {
      const Decoder decoder = describe_decoder(JsonObject::parse(test::mutated(valid, valid.size(), random), "config"));
      const Plan plan = make_plan(decoder, DType::kBFloat16);
      ++accepted;
      EXPECT_EQ(plan.heads % plan.kv_heads, 0);
      EXPECT_LE(2 * std::ssize(plan.ropes[0].frequencies), plan.head_dim);
      for (const PlannedTensor& tensor : tensors_of(plan)) EXPECT_GT(std::ranges::min(tensor.shape), 0);
    });
  }
  EXPECT_GT(accepted, 100);
  EXPECT_LT(accepted, 3900);
}

}  // namespace
}  // namespace halfweight
