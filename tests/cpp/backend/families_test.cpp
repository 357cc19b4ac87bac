// Each family, and each part of the plan that only some models use, gives the reference's log-probabilities. A test
// skips if the device's back end refuses its plan.
#include <functional>

#include "backend/harness.h"
#include "backend/near_ties.h"
#include "format/fp8_activations.h"
#include "support/tiny_model.h"

namespace halfweight::test {
namespace {

struct Case {
  std::string name;
  TinySpec spec;
  std::function<void(Plan&)> change;
  int length = 70;
};

void PrintTo(const Case& each, std::ostream* out) { *out << each.name; }

std::function<void(Plan&)> in_each_block(const std::function<void(Block&)>& change) {
  return [change](Plan& plan) { std::ranges::for_each(plan.blocks, change); };
}

void use_fp8_cache(Plan& plan) {
  for (Block& block : plan.blocks) block.attention.cache = CacheType::kFp8;
}

void use_fp8_activations(Plan& plan) {
  for (PlannedMatrix& matrix : plan.matrices) matrix.fp8_activations = matrix.in_block;
}

std::vector<Case> families() {
  std::vector<Case> cases;
  cases.reserve(kAllFamilies.size());
  for (const char* family : kAllFamilies) cases.push_back({family, {.family = family, .window = 24}});
  return cases;
}

// One part at a time, in a Llama, so that a failure points to it.
std::vector<Case> parts() {
  const auto add_branch_norms = [](Plan& plan) {
    for (auto& [attention, mlp] : plan.blocks) attention.branch_norm = mlp.norm, mlp.branch_norm = attention.norm;
  };
  const auto add_sinks = [](Plan& plan) {
    for (Block& block : plan.blocks) block.attention.sinks = plan.norms[block.attention.query_norm].weight;
  };
  return {
      {"ScaledEmbedding", {}, [](Plan& plan) { plan.embedding->scale = 9.7F; }},
      {"BranchNorms", {.biases = true}, add_branch_norms},
      {"BranchNormsOfAWideResidual",
       {.hidden_size = 3840, .layers = 1, .ffn_size = 32, .vocab_size = 50},
       add_branch_norms,
       23},
      {"ScoreCap", {}, in_each_block([](Block& block) { block.attention.score_cap = 1.5F; })},
      {"LogitCap", {}, [](Plan& plan) { plan.head->logit_cap = 2; }},
      // There are as many heads as channels, so that the weights of a norm can serve as sinks.
      {"Sinks", {.family = "qwen3", .heads = 16, .head_dim = 16}, add_sinks},
      {"GeGlu", {}, in_each_block([](Block& block) { block.mlp.activation = Activation::kGeGlu; })},
      {"Fp8Cache", {.head_dim = 64}, use_fp8_cache},
      {"Fp8CacheWithKeyBiases", {.family = "qwen2", .head_dim = 128, .window = 24}, use_fp8_cache},
      {"Fp8CacheOfAnOddHeadSize", {.family = "qwen3", .head_dim = 22}, use_fp8_cache},
      {"Fp8Activations",
       {.hidden_size = 128, .layers = 1, .ffn_size = 128, .vocab_size = 50},
       use_fp8_activations,
       format::kFp8TokensForAnyWeights + 21},
  };
}

// The heads of the published models, in contexts of several pages.
std::vector<Case> real_heads() {
  const auto with = [](const char* family, int heads, int kv_heads, int head_dim) {
    return Case{family,
                {.family = family,
                 .hidden_size = 128,
                 .heads = heads,
                 .kv_heads = kv_heads,
                 .head_dim = head_dim,
                 .ffn_size = 128,
                 .vocab_size = 50,
                 .window = 100},
                {},
                150};
  };
  return {with("gemma2", 2, 1, 256), with("gemma3_text", 2, 1, 256), with("phi3", 3, 3, 96),
          with("olmo2", 3, 3, 128),  with("ministral3", 4, 1, 128),  with("gpt_oss", 8, 1, 64)};
}

std::vector<Case> mixtures() {
  const auto stored_as = [](Format format) { return [format](Plan& plan) { assign_storage(plan, format); }; };
  return {
      {"SoftmaxOfAll", {.family = "qwen3_moe", .extra_config = R"("norm_topk_prob": false)"}},
      {"ADenseLayerBetween", {.family = "qwen3_moe", .layers = 3, .extra_config = R"("mlp_only_layers": [1])"}},
      {"OneChosen", {.family = "mixtral", .chosen = 1}},
      {"AllChosen", {.family = "mixtral", .experts = 3, .chosen = 3}},
      {"ManyExperts", {.family = "qwen3_moe", .hidden_size = 64, .ffn_size = 32, .experts = 128, .chosen = 8}, {}, 40},
      {"SizesThatAreMultiplesOfNothing",
       {.family = "gpt_oss", .hidden_size = 67, .ffn_size = 131, .experts = 5, .chosen = 3}},
      {"ExpertsOfManyTiles",
       {.family = "granitemoe", .hidden_size = 384, .layers = 1, .ffn_size = 256, .experts = 4},
       {},
       40},
      {"Unpruned", {.family = "mixtral", .sparsity = 0}},
      {"Bitmap", {.family = "mixtral"}, stored_as(Format::kBitmap)},
      {"Dense", {.family = "mixtral"}, stored_as(Format::kDense)},
      {"Fp8Cache", {.family = "gpt_oss", .head_dim = 64, .window = 24}, use_fp8_cache},
  };
}

using Parameters = std::tuple<Device, Case>;

class Plans : public testing::TestWithParam<Parameters> {};

TEST_P(Plans, GiveTheAnswersOfTheReference) {
  const auto& [device, each] = GetParam();
  if (device == Device::kCuda && !cuda_available()) GTEST_SKIP() << "needs a GPU and a CUDA build";
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    SCOPED_TRACE(long_name(element_type(dtype)));
    TinySpec spec = each.spec;
    spec.dtype = dtype;
    Plan plan = tiny_plan(spec);
    if (each.change) each.change(plan);
    expect_correct_steps(device, plan, *tiny_tensors(spec), each.length);
  }
}

std::string label(const testing::TestParamInfo<Parameters>& info) {
  return text(std::get<Case>(info.param).name, "_", device_label({std::get<Device>(info.param), 0}));
}

INSTANTIATE_TEST_SUITE_P(Families, Plans, testing::Combine(all_devices(), testing::ValuesIn(families())), label);
INSTANTIATE_TEST_SUITE_P(Parts, Plans, testing::Combine(all_devices(), testing::ValuesIn(parts())), label);
INSTANTIATE_TEST_SUITE_P(RealHeads, Plans, testing::Combine(all_devices(), testing::ValuesIn(real_heads())), label);
INSTANTIATE_TEST_SUITE_P(Mixtures, Plans, testing::Combine(all_devices(), testing::ValuesIn(mixtures())), label);

// The rounding reference, left to choose its own experts, stands in for a back end.
TEST(NearTies, AreFoundFromTheAnswersAlone) {
  for (const int experts : {8, 64}) {
    const TinySpec spec{
        .family = "qwen3_moe", .hidden_size = 64, .ffn_size = 32, .experts = experts, .chosen = 2 + (experts / 10)};
    const auto tensors = tiny_tensors(spec);
    const Reference exact(tiny_plan(spec), *tensors, Rounding::kNone);
    const Reference rounded(tiny_plan(spec), *tensors, Rounding::kHalf);
    std::vector<Token> tokens(150);
    std::ranges::generate(tokens, [random = std::minstd_rand(1)]() mutable { return random() % 200; });
    const Rows actual = rounded.log_probabilities(tokens);
    std::map<int, std::vector<double>> answers;
    for (const std::vector<double>& row : actual) answers.emplace(answers.size(), row);

    const Expected expected = expected_answers(exact, rounded, tokens, {}, answers);
    EXPECT_NE(expected.exact, exact.log_probabilities(tokens)) << "no experts were swapped, so this tests nothing";
    expect_within_rounding(actual, expected.exact, expected.rounded);
  }
}

// Here the second router's tie arises only after the first one's swap, and that swap alone takes the answer further
// off.
TEST(NearTies, AreFoundAtTwoRoutersOfOneToken) {
  const TinySpec spec{.family = "gpt_oss", .head_dim = 64, .window = 24};
  Plan plan = tiny_plan(spec);
  use_fp8_cache(plan);
  const auto tensors = tiny_tensors(spec);
  const Reference exact(plan, *tensors, Rounding::kNone);
  const std::vector<Token> tokens = {138, 58, 63, 29, 137, 156, 167, 83, 4, 7, 150, 125};
  Circumstances taken;
  Rows actual = exact.log_probabilities(tokens, taken);
  for (const Block& block : plan.blocks) {
    const auto route = taken.routes.find({6, block.mlp.router.value_or(Router{}).matrix});
    std::swap(route->second.order[1], route->second.order[2]);
    taken.routes.erase(std::next(route), taken.routes.end());
    actual = exact.log_probabilities(tokens, taken);
  }
  std::map<int, std::vector<double>> answers;
  for (const std::vector<double>& row : actual) answers.emplace(answers.size(), row);
  EXPECT_EQ(expected_answers(exact, Reference(plan, *tensors, Rounding::kHalf), tokens, {}, answers).exact, actual);
}

}  // namespace
}  // namespace halfweight::test
