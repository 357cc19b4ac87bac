// What the CPU back end promises beyond tests/cpp/backend.
#include <gmock/gmock.h>

#include <numeric>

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
std::vector<float> last_logprobs(std::string_view instruction_set, int chunk) {
  const ForcedInstructionSet forced(instruction_set);
  const auto backend = load({.family = "qwen3", .dtype = DType::kFloat16});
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

TEST_P(WholeModel, AgreesWithTheDefaultInstructionSet) {
  EXPECT_THAT(last_logprobs(GetParam(), 160),
              testing::Pointwise(testing::FloatNear(2e-3F), last_logprobs(cpu::chosen_instruction_set(), 160)));
}

INSTANTIATE_TEST_SUITE_P(Cpu, WholeModel, all_instruction_sets(), instruction_set_label);

TEST(CpuBackend, RefusesAnUnknownInstructionSet) {
  const ForcedInstructionSet forced("mmx");
  EXPECT_THAT([] { load({}); }, ThrowsMessage<InvalidArgument>(AllOf(HasSubstr("'mmx'"), HasSubstr("portable"))));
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
