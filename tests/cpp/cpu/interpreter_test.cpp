// What the CPU back end promises beyond tests/cpp/backend.
#include <gmock/gmock.h>

#include <map>
#include <numeric>
#include <set>

#include "backend/cpu/cpu.h"
#include "backend/timing.h"
#include "cpu/instruction_sets.h"
#include "halfweight/error.h"
#include "support/tiny_model.h"

namespace halfweight::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr BackendOptions kOptions{
    .max_slots = 1, .max_tokens = 160, .max_samples = 1, .max_positions = 160, .token_count = 200};

std::unique_ptr<Backend> load(const TinySpec& spec, const Progress& progress = {}) {
  return cpu::make_backend(tiny_plan(spec), *tiny_tensors(spec), kOptions, progress);
}

/// The log-probabilities, by token, after a fixed prompt that is fed `chunk` tokens at a time.
std::vector<float> last_logprobs(std::string_view instruction_set, int chunk,
                                 const TinySpec& spec = {.family = "qwen3", .dtype = DType::kFloat16}) {
  const ForcedInstructionSet forced(instruction_set);
  const auto backend = load(spec);
  EXPECT_THAT(backend->device_name(), HasSubstr(std::string(instruction_set)));
  std::vector<int> pages(kOptions.max_positions / kPageTokens);
  std::iota(pages.begin(), pages.end(), 0);
  backend->allocate_cache(static_cast<int>(pages.size()));
  std::vector<float> logprobs(kOptions.token_count);
  for (int position = 0; position < kOptions.max_positions; position += chunk) {
    Step step{.segments = {{.position = position, .count = chunk, .pages = pages}},
              .tokens = std::vector<Token>(chunk),
              .samples = {{.row = chunk - 1, .top = kOptions.token_count}}};
    std::iota(step.tokens.begin(), step.tokens.end(), position);
    backend->submit(step);
    const std::vector<SampleResult> answers = backend->collect();
    for (const Logprob& entry : answers.at(0).logprobs.top) logprobs[entry.token] = entry.logprob;
  }
  return logprobs;
}

class WholeModel : public InstructionSetTest {};

TEST_P(WholeModel, ChunkingChangesNoBit) {
  const std::vector<float> whole = last_logprobs(GetParam(), 160);
  EXPECT_EQ(last_logprobs(GetParam(), 1), whole);
  EXPECT_EQ(last_logprobs(GetParam(), 20), whole);
}

TEST_P(WholeModel, ChunkingChangesNoBitOfAMixture) {
  const TinySpec spec{.family = "gpt_oss", .hidden_size = 64, .ffn_size = 64, .window = 20, .chosen = 3};
  EXPECT_EQ(last_logprobs(GetParam(), 1, spec), last_logprobs(GetParam(), 160, spec));
}

TEST_P(WholeModel, AgreesWithTheDefaultInstructionSet) {
  EXPECT_THAT(last_logprobs(GetParam(), 160),
              testing::Pointwise(testing::FloatNear(2e-3F), last_logprobs(cpu::chosen_instruction_set(), 160)));
}

INSTANTIATE_TEST_SUITE_P(Cpu, WholeModel, all_instruction_sets(), instruction_set_label);

TEST(CpuBackend, RefusesAnUnknownInstructionSet) {
  const ForcedInstructionSet forced("mmx");
  EXPECT_THAT([] { load({}); }, ThrowsMessage<InvalidArgument>(AllOf(HasSubstr("'mmx'"), HasSubstr("portable"))));
}

TEST(CpuBackend, GivesATapEachExpertsOwnInputs) {
  struct Rows : Tap {
    std::map<int, std::set<float>> first_channels;

    void add(const TapInput& tapped) override {
      const auto& input = std::get<CpuTapInput>(tapped);
      for (int t = 0; t < input.tokens; ++t) first_channels[input.expert].insert(input.values[t * cpu::kDepth]);
    }
    [[nodiscard]] std::vector<double> squares() const override { return {}; }
  };
  constexpr int kTokens = 16;
  const TinySpec spec{.family = "mixtral", .layers = 1, .chosen = 3};
  const Plan plan = block_plans(tiny_plan(spec)).front();
  std::vector<Rows> rows(plan.matrices.size());
  std::vector<Tap*> taps(rows.size());
  std::ranges::transform(rows, taps.begin(), [](Rows& tap) { return &tap; });
  std::vector<float> residual(std::size_t{kTokens} * plan.hidden_size);
  std::ranges::generate(residual,
                        [random = std::mt19937(1)]() mutable { return std::normal_distribution<float>()(random); });
  const std::array pages = {0};
  cpu::make_runner(plan, *tiny_tensors(spec), kOptions, 1)
      ->run({.segments = {{.count = kTokens, .pages = pages}}}, residual, taps);

  // Each token that the router saw reaches three experts, and each expert's down matrix gets as many as its up matrix.
  const Mlp& mlp = plan.blocks[0].mlp;
  std::map<float, int> experts_of;
  for (const auto& [expert, tokens] : rows[mlp.up].first_channels) {
    for (const float token : tokens) ++experts_of[token];
    EXPECT_EQ(rows[mlp.down].first_channels[expert].size(), tokens.size());
  }
  const std::set<float>& routed = rows[mlp.router.value_or(Router{}).matrix].first_channels[0];
  EXPECT_EQ(routed.size(), kTokens);
  for (const float token : routed) EXPECT_EQ(experts_of[token], 3);
}

TEST(CpuBackend, HoldsATiedEmbeddingOnce) {
  const Footprint tied = load({.tied_head = true})->footprint();
  EXPECT_EQ(tied.weight_bytes, tied.step_weight_bytes);
  // An untied head has other weights, and so other escapes.
  EXPECT_NEAR(tied.weight_bytes, load({})->footprint().step_weight_bytes, 1000);
}

TEST(CpuBackend, ReportsProgressToTheEnd) {
  std::vector<double> shares;
  load({}, [&](std::string_view /*stage*/, std::int64_t done, std::int64_t total) {
    shares.push_back(static_cast<double>(done) / static_cast<double>(total));
  });
  ASSERT_GT(shares.size(), 1);
  EXPECT_TRUE(std::ranges::is_sorted(shares));
  EXPECT_EQ(shares.back(), 1);
}

TEST(CpuBackend, RefusesWeightsBeyondTheFreeMemory) {
  struct Ones : MemoryTensors {
    TensorInfo huge{.shape = {1 << 30, 1 << 16}};

    [[nodiscard]] const TensorInfo& info(const std::string& /*name*/) const override { return huge; }
    void read_rows(const std::string& /*name*/, std::int64_t /*first_row*/, DType dtype,
                   std::span<Half> out) const override {
      std::ranges::fill(out, to_half(1, dtype));
    }
  };
  Plan plan = tiny_plan({});
  plan.matrices = {{.parts = {{.weight = "huge", .rows = 1 << 30}}, .columns = 1 << 16}};
  EXPECT_THAT([&] { cpu::make_backend(plan, Ones(), kOptions, {}); },
              ThrowsMessage<Error>(HasSubstr("not enough memory for the model's weights: 105555.")));
}

TEST(CpuBackend, RefusesACacheBeyondTheFreeMemory) {
  EXPECT_THAT([] { load({.head_dim = 256})->allocate_cache(std::numeric_limits<int>::max()); },
              ThrowsMessage<Error>(HasSubstr("not enough memory for the KV cache")));
}

TEST(CpuBackend, TimesAMatrixBesideItsDenseForm) {
  const TinySpec spec{.hidden_size = 256, .layers = 1, .ffn_size = 512};
  const Plan plan = tiny_plan(spec);
  const LinearReport timing =
      cpu::time_linear(plan.matrices[plan.blocks[0].mlp.up], *tiny_tensors(spec), spec.dtype, std::array{5});
  EXPECT_EQ(timing.format, "bitmap16");
  EXPECT_THAT(timing.baseline, HasSubstr("dense16"));
  EXPECT_NEAR(timing.bits_per_weight, 9, 0.1);
  ASSERT_EQ(timing.batches.size(), 1);
  EXPECT_EQ(timing.batches[0].batch, 5);
  EXPECT_EQ(timing.batches[0].error, 0);
}

}  // namespace
}  // namespace halfweight::test
