#include "halfweight/bench.h"

#include "bench/profile.h"
#include "engine/loading.h"
#include "engine/on_each_device.h"
#include "engine/refusal.h"
#include "model/model.h"

namespace halfweight {
namespace {

using test::refuses;
using testing::SizeIs;

class Bench : public test::OnEachDevice {};

TEST_P(Bench, DecodeTimesWholeBatchesBesideTheirFloors) {
  // The prompts of the larger batch take more steps than there are new tokens.
  const DecodeReport report = bench_decode(folder(), {.batches = {1, 6}, .prompt_tokens = 40, .new_tokens = 5},
                                           on_device({.max_num_batched_tokens = 24}));
  ASSERT_THAT(report.batches, SizeIs(2));
  for (const DecodeReport::Batch& batch : report.batches) {
    EXPECT_EQ(batch.steps, 4);
    EXPECT_NEAR(batch.tokens_per_second * batch.step_microseconds * 1e-6, batch.batch, 1e-9);
  }
  EXPECT_EQ(report.peak_gpu_bytes.has_value(), GetParam() == Device::kCuda);
  const std::int64_t held =
      report.engine.weight_bytes + (report.engine.kv_cache_tokens * report.engine.kv_bytes_per_token);
  EXPECT_GE(report.peak_gpu_bytes.value_or(held), held);
  // The four steps of the lone request read 41 to 44 cached tokens.
  const double cache_bytes = 42.5 * report.engine.kv_bytes_per_token;
  EXPECT_DOUBLE_EQ(report.batches[0].floor_tokens_per_second,
                   report.bytes_per_second / (report.engine.step_weight_bytes + cache_bytes));
  EXPECT_DOUBLE_EQ(report.batches[0].baseline_tokens_per_second,
                   report.bytes_per_second / (report.engine.dense_step_weight_bytes + cache_bytes));
}

TEST_P(Bench, DecodeRefusesABatchThatCannotRunTogether) {
  const auto run = [&](const DecodeWorkload& workload, const EngineOptions& options = {}) {
    return [=, this] { bench_decode(folder(), workload, on_device(options)); };
  };
  EXPECT_THAT(run({.batches = {}}), refuses("no batch size"));
  EXPECT_THAT(run({.batches = {0}}), refuses("a batch size is 0"));
  EXPECT_THAT(run({.new_tokens = 1}), refuses("new_tokens is 1"));
  EXPECT_THAT(run({.prompt_tokens = 500, .new_tokens = 20}), refuses("at most the context, 512"));
  EXPECT_THAT(run({.batches = {4}, .prompt_tokens = 30, .new_tokens = 2}, {.kv_cache_tokens = 64}),
              refuses("needs a KV cache of 128 tokens"));
  EXPECT_THAT(
      run({.batches = {4}, .prompt_tokens = 30, .new_tokens = 2}, {.max_model_len = 32, .max_num_batched_tokens = 8}),
      refuses("cannot decode together"));
}

TEST_P(Bench, TheProfileDividesAStepAndItsFloor) {
  const DecodeReport report = bench_decode(
      folder(), {.batches = {1, 3, 12}, .prompt_tokens = 20, .new_tokens = 5, .top_p = 0.9F, .profile = true},
      on_device());
  for (const DecodeReport::Batch& batch : report.batches) {
    std::vector<std::string> names;
    double total = 0;
    double floor = 0;
    for (const DecodeReport::PhaseTime& phase : batch.phases) {
      names.push_back(phase.name);
      total += phase.microseconds;
      floor += phase.floor_microseconds;
      EXPECT_LT(std::abs(phase.microseconds), 1e8) << phase.name << " has a mark that was never noted";
    }
    EXPECT_THAT(names, testing::ElementsAre("norm", "qkv", "attention", "attention output", "gate and up", "down",
                                            "head", "sampling"));
    EXPECT_GT(total, 0);
    // No phase's floor counts the norms' weights: five vectors of 96 floats.
    floor += 1e6 * 5 * 96 * sizeof(float) / report.bytes_per_second;
    EXPECT_NEAR(floor * 1e-6 * batch.floor_tokens_per_second, batch.batch, 1e-9);
    EXPECT_GT(batch.sampled_step_microseconds.value_or(0), 0);
  }
}

TEST_P(Bench, OnlyProfiledStepsHaveMarksAndTheyDrawTheSameTokens) {
  ProfilingBackend* backend = nullptr;
  const EngineOptions options = on_device({.kv_cache_tokens = 256, .enable_prefix_caching = false});
  Engine engine(load_model(folder(), options, 0, {}, [&](const auto&... arguments) {
    auto made = make_profiling_backend(arguments..., {});
    backend = made.get();
    return made;
  }));
  std::vector<std::vector<Token>> tokens;
  for (const bool profiled : {false, true, false}) {
    backend->set_profiling(profiled);
    tokens.push_back(engine.generate({{1, 2, 3}}, {.max_tokens = 6, .seed = 1, .ignore_eos = true}).front().tokens);
    EXPECT_EQ(backend->marks().empty(), !profiled);
  }
  EXPECT_THAT(tokens, testing::Each(tokens.front()));
}

TEST_P(Bench, ALoadedModelRunsOnAfterARefusal) {
  DecodeBench bench(folder(), on_device({.kv_cache_tokens = 128, .max_num_batched_tokens = 8}));
  EXPECT_THAT([&] { bench.run({.batches = {4}, .prompt_tokens = 30, .new_tokens = 2}); },
              refuses("cannot decode together"));
  EXPECT_THAT([&] { bench.run({.prompt_tokens = 30, .new_tokens = 2, .top_p = 0.0F}); }, refuses("top_p is 0"));
  const DecodeReport::Batch batch = bench.run({.batches = {2}, .prompt_tokens = 30, .new_tokens = 4}).batches.at(0);
  EXPECT_EQ(batch.steps, 3);
  EXPECT_FALSE(batch.sampled_step_microseconds);
  EXPECT_THAT(batch.phases, SizeIs(0));
}

TEST(Profile, AveragesSignedTimesOverStepsAndLayers) {
  const Plan plan = open_model(SyntheticModel{"opt-6.7b:layers=2"}, DType::kAuto).plan;
  const auto step = [&](std::int64_t second_norm) {
    const MatrixId qkv = plan.blocks[0].attention.qkv;
    const MatrixId up = plan.blocks[1].mlp.up;
    const MatrixId head = plan.head->matrix;
    return std::vector<PhaseMark>{{Phase::kNorm, qkv, 0},          {Phase::kGemm, qkv, 4000},
                                  {Phase::kNorm, up, second_norm}, {Phase::kGemm, up, 10000},
                                  {Phase::kNorm, head, 15000},     {Phase::kGemm, head, 16000},
                                  {Phase::kEnd, head, 20000}};
  };
  const std::vector<std::int64_t> bytes(plan.matrices.size(), 3000);
  std::vector<std::tuple<std::string, double, double, std::optional<double>>> rows;
  for (const auto& phase :
       summarize_phases(std::vector{step(7000), step(11000)}, plan, {.matrix_bytes = bytes, .bytes_per_second = 1e9})) {
    rows.emplace_back(phase.name, phase.microseconds, phase.floor_microseconds, phase.layer_microseconds);
  }
  EXPECT_THAT(rows, testing::ElementsAre(std::tuple("norm", 5, 0, 2.5), std::tuple("qkv", 5, 3, 2.5),
                                         std::tuple("up", 5, 3, 2.5), std::tuple("head", 5, 3, std::nullopt)));
}

TEST(Profile, CountsOnlyTheChosenExpertsAndTheTokensInAWindow) {
  const Plan mixture = open_model(SyntheticModel{"qwen3-30b-a3b:layers=1,experts=16,chosen=4"}, DType::kAuto).plan;
  const Footprint footprint{.step_weight_bytes = 1000,
                            .matrix_bytes = std::vector<std::int64_t>(mixture.matrices.size(), 16)};
  EXPECT_DOUBLE_EQ(count_weight_reads(mixture, footprint, 1).dense, 2.0 * mixture.active_weights());
  // Two tokens miss 9 of the 16 experts, in each of two matrices.
  EXPECT_DOUBLE_EQ(count_weight_reads(mixture, footprint, 2).packed, 1000 - (2 * 9));

  // Five layers have a window, and the sixth has none.
  const Plan windowed = open_model(SyntheticModel{"gemma-3-12b:layers=6,window=64"}, DType::kAuto).plan;
  StepWork work;
  work.add_attention(windowed, {.kv_bytes_per_token = 6}, 99, 2);
  EXPECT_DOUBLE_EQ(work.cache_bytes, (5 * 65) + 101);
  EXPECT_DOUBLE_EQ(work.attended_pairs, (5 * (64 + 64)) + 100 + 101);
}

TEST_P(Bench, LinearAgreesWithItsBaseline) {
  const LinearReport report = bench_linear(MatrixShape{.rows = 1024, .columns = 2048}, {1, 3}, on_device());
  EXPECT_EQ(report.rows, 1024);
  EXPECT_EQ(report.columns, 2048);
  EXPECT_LT(report.bits_per_weight, 12);
  ASSERT_THAT(report.batches, SizeIs(2));
  for (const LinearReport::Batch& batch : report.batches) EXPECT_LT(batch.error, 0.01);
}

TEST_P(Bench, LinearCoversEachMatrixOfABlock) {
  std::vector<std::tuple<std::string, int, int>> matrices;
  for (const LinearReport& report : bench_linear(folder(), {1}, on_device())) {
    matrices.emplace_back(report.name, report.rows, report.columns);
  }
  EXPECT_THAT(matrices, testing::ElementsAre(std::tuple("qkv", 256, 96), std::tuple("attention output", 96, 128),
                                             std::tuple("gate and up", 320, 96), std::tuple("down", 96, 160)));
}

TEST_P(Bench, TheEngineCountsTheHeadsOfTheGpu) {
  // The batch is padded to 16 rows, and only nine count.
  Engine engine(folder(), on_device({.kv_cache_tokens = 256}));
  engine.generate(std::vector(9, std::vector<Token>{1, 2}), {.max_tokens = 5, .ignore_eos = true});
  const Plan plan = open_model(folder(), DType::kAuto).plan;
  EXPECT_EQ(engine.stats().attention_heads,
            GetParam() == Device::kCuda ? std::ssize(plan.blocks) * plan.heads * 9 * 4 : 0);
  EXPECT_EQ(engine.stats().softmax_fallbacks, 0);
}

TEST(BenchAttention, RefusesSizesThatNoKernelTakes) {
  const auto run = [](const AttentionWorkload& workload) { return [=] { bench_attention(workload); }; };
  EXPECT_THAT(run({.heads = 0}), refuses("heads is 0"));
  EXPECT_THAT(run({.heads = 12}), refuses("a divisor of the 12 heads"));
  EXPECT_THAT(run({.head_dim = 63}), refuses("head_dim is 63"));
  EXPECT_THAT(run({.batches = {0}}), refuses("a batch size is 0"));
  EXPECT_THAT(run({.contexts = {1}, .prefill = true}), refuses("a context is 1"));
  EXPECT_THAT(run({.batches = {4096}, .contexts = {1 << 20}}), refuses("from 1 to 4096 at a batch of 4096"));
}

INSTANTIATE_TEST_SUITE_P(Devices, Bench, testing::ValuesIn(test::kDevices), test::device_name);

}  // namespace
}  // namespace halfweight
