// The persistent kernel, against the reference and against the same steps in separate kernels. Targets without it
// must give the same answers.
#include "backend/gpu/kernels/persistent/persistent.h"

#include <gmock/gmock.h>

#include <future>

#include "backend/harness.h"
#include "base/parallel.h"
#include "gpu/player.h"
#include "gpu/quantized_tensors.h"

namespace halfweight::test {
namespace {

/// The reference's answers, and so how much rounding may change them.
class Expected {
 public:
  Expected(const TinySpec& spec, const TensorSource& tensors, const Script& script) {
    std::array<std::unique_ptr<Reference>, 2> references;
    parallel_for(2, [&](std::int64_t i) {
      references[i] = std::make_unique<Reference>(tiny_plan(spec), tensors, i == 0 ? Rounding::kNone : Rounding::kHalf);
    });
    std::array<Answers, 2> answers;
    parallel_for(std::int64_t{2} * kRequests, [&](std::int64_t i) {
      const int request = static_cast<int>(i / 2);
      const int context = script.contexts[request];
      const Rows rows =
          references[i % 2]->log_probabilities(script.tokens(request, context + script.steps_of(request)));
      answers[i % 2][request].assign(rows.begin() + context, rows.end());
    });
    exact_ = joined(answers[0]);
    rounded_ = joined(answers[1]);
  }

  void expect_correct(const Answers& answers) const { expect_within_rounding(joined(answers), exact_, rounded_); }

  /// Expects the two to differ by no more than rounding explains.
  void expect_alike(const Answers& one, const Answers& other) const {
    Rows shifted = joined(one);
    const Rows base = joined(other);
    for (std::size_t i = 0; i < shifted.size(); ++i) {
      for (std::size_t j = 0; j < shifted[i].size(); ++j) shifted[i][j] += exact_[i][j] - base[i].at(j);
    }
    expect_within_rounding(shifted, exact_, rounded_);
  }

 private:
  Rows exact_;
  Rows rounded_;
};

const Script kWithContexts{.contexts = {150, 70}};

TinySpec small(DType dtype, int head_dim = 64) {
  return {.dtype = dtype,
          .hidden_size = 128,
          .heads = 2,
          .kv_heads = 1,
          .head_dim = head_dim,
          .ffn_size = 128,
          .vocab_size = kVocabSize,
          .max_positions = kPositions};
}

/// Returns the heads that the persistent kernel recomputed.
std::int64_t check(const TinySpec& spec, const TensorSource& tensors, const Script& script) {
  SCOPED_TRACE(text(spec.family, spec.dtype == DType::kBFloat16 ? ", bfloat16" : ", float16", ", hidden size ",
                    spec.hidden_size, ", heads of ", spec.head_dim));
  const Expected expected(spec, tensors, script);
  Player player(spec, tensors);
  const Answers persistent = player.play(script);
  expected.expect_correct(persistent);
  expected.expect_alike(persistent, Player(spec, tensors, kSeparate).play(script));
  return player.stats().softmax_fallbacks;
}

/// Fills the zeros of the tensors whose names contain `part`, which gives them another codec.
void unprune(const TinySpec& spec, MemoryTensors& tensors, const std::string& part) {
  for (const PlannedTensor& tensor : tensors_of(tiny_plan(spec))) {
    if (tensor.name.find(part) == std::string::npos) continue;
    float last = 0;
    for (float& value : tensors.values(tensor.name)) last = value = value == 0 ? -last : value;
  }
}

/// Token 0 alone gets channel 0, which the first norm makes about 11.
void mark_token_zero(const TinySpec& spec, MemoryTensors& tensors) {
  std::vector<float>& table = tensors.values("model.embed_tokens.weight");
  for (std::size_t i = 0; i < table.size(); i += spec.hidden_size) table[i] = i == 0 ? 8 : 0;
  tensors.values("model.layers.0.input_layernorm.weight")[0] = 1;
}

using GpuPersistent = GpuTest;

// Each of 132 SMs has three items of the gate and up GEMM, and more in a step than its ring has stages.
TEST_F(GpuPersistent, FillsEverySmWithExactAndRoundedValues) {
  for (const auto& [dtype, head_dim] : {std::pair{DType::kBFloat16, 64}, {DType::kFloat16, 128}}) {
    SCOPED_TRACE(text("heads of ", head_dim));
    TinySpec spec = small(dtype, head_dim);
    spec.hidden_size = 1024, spec.heads = 8, spec.kv_heads = 2, spec.ffn_size = 6400;
    const auto tensors = tiny_tensors(spec);
    unprune(spec, *tensors, "layers.1.mlp.down_proj");
    const Expected expected(spec, *tensors, {});
    for (const Values values : {Values::kExact, Values::kInt8, Values::kInt4, Values::kFp8}) {
      SCOPED_TRACE(text("values ", static_cast<int>(values)));
      const Answers persistent = Player(spec, *tensors, {}, {Format::kAuto, values}).play({});
      const Answers separate = Player(spec, *tensors, kSeparate, {Format::kAuto, values}).play({});
      if (values == Values::kExact) expected.expect_correct(persistent);
      expected.expect_alike(persistent, separate);
    }
  }
}

/// A model whose hidden size is no multiple of a tile's width, and whose blocks have `kinds` of quantization in turn.
void check_quantized(DType dtype, std::span<const QuantizedTensors::Kind> kinds, const Script& script) {
  TinySpec spec = small(dtype, dtype == DType::kBFloat16 ? 128 : 64);
  spec.hidden_size = 320, spec.ffn_size = 1056, spec.layers = 3;
  const auto plain = tiny_tensors(spec);
  const QuantizedTensors tensors(tiny_plan(spec), *plain, kinds);
  const Expected expected(spec, *plain, script);
  const Answers persistent = Player(tensors.plan(), tensors).play(script);
  expected.expect_correct(persistent);
  expected.expect_alike(persistent, Player(tensors.plan(), tensors, kSeparate).play(script));
}

TEST_F(GpuPersistent, DecodesEveryKindOfQuantizedMatrix) {
  const std::vector<QuantizedTensors::Kind> kinds{{{LevelType::kInt4, 128}},
                                                  {{LevelType::kInt4, 32, true}},
                                                  {{LevelType::kInt4, 64}, /*has_wide_scales=*/true},
                                                  {{LevelType::kInt8, 64}},
                                                  {{LevelType::kInt8, 128, true}},
                                                  {{LevelType::kInt8, 32, true}, /*has_wide_scales=*/true},
                                                  {{LevelType::kFp8, 128}},
                                                  {{LevelType::kFp8, 64}, /*has_wide_scales=*/true},
                                                  {{LevelType::kInt4, 96}, false, /*has_column_order=*/true}};
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) check_quantized(dtype, kinds, kWithContexts);
}

TEST_F(GpuPersistent, GathersTheInputOfAQuantizedMatrixInItsColumnOrder) {
  const std::vector<QuantizedTensors::Kind> kinds{{.quantization = {LevelType::kInt4, 64}, .has_column_order = true}};
  Script script = kWithContexts;
  script.batches = {1, 2, 2, 1, 1, 2};
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) check_quantized(dtype, kinds, script);
}

TEST_F(GpuPersistent, TakesMoreLayersThanOneLaunchHolds) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (const int head_dim : {64, 128}) {
      TinySpec spec = small(dtype, head_dim);
      spec.layers = (gpu::persistent::kMaxTasks / 4) + 3;
      const auto tensors = tiny_tensors(spec);
      unprune(spec, *tensors, text("layers.", spec.layers - 2, "."));
      EXPECT_EQ(check(spec, *tensors, kWithContexts), 0);
    }
  }
}

TEST_F(GpuPersistent, TakesMorePiecesThanSms) {
  TinySpec wide = small(DType::kBFloat16);
  wide.hidden_size = gpu::kMaxHiddenSize, wide.layers = 1, wide.ffn_size = 32;
  check(wide, *tiny_tensors(wide), {});

  // Also LayerNorm after the blocks, and GEMMs before the first block and after the last.
  TinySpec many_heads = small(DType::kFloat16);
  many_heads.family = "opt", many_heads.extra_config = kLikeOpt350m;
  many_heads.hidden_size = 576, many_heads.heads = 36;
  check(many_heads, *tiny_tensors(many_heads), kWithContexts);
}

TEST_F(GpuPersistent, RecomputesASoftmaxThatOverflows) {
  for (const auto& [dtype, head_dim] : {std::pair{DType::kBFloat16, 128}, {DType::kFloat16, 64}}) {
    TinySpec spec = small(dtype, head_dim);
    spec.family = "qwen2", spec.heads = 8, spec.extra_config = R"("rope_theta": 1e12)";
    const auto tensors = tiny_tensors(spec);
    mark_token_zero(spec, *tensors);
    // In a channel that RoPE hardly turns, token 0's key is about 90, and the last three heads' queries are 32.
    const auto set_channel = [&](const std::string& name, int head, float weight, float bias) {
      const std::size_t row = ((head + 1) * spec.head_dim) - 1;
      const auto weights = std::span(tensors->values(name + ".weight")).subspan(row * spec.hidden_size);
      std::ranges::fill(weights.first(spec.hidden_size), 0.0F);
      weights[0] = weight;
      tensors->values(name + ".bias")[row] = bias;
    };
    set_channel("model.layers.0.self_attn.k_proj", 0, 8, 0);
    for (int head = 0; head < spec.heads; ++head)
      set_channel("model.layers.0.self_attn.q_proj", head, 0, head < 5 ? 0 : 32);
    Script script = kWithContexts;
    script.marked_request = 0, script.marked_position = 77;
    const bool unified = !runs(gpu::KernelSet::kPortable);
    EXPECT_EQ(check(spec, *tensors, script), unified ? spec.heads * script.steps_of(0) : 0);
  }
}

void check_overflow(DType dtype, float weight) {
  const TinySpec spec = small(dtype);
  const auto tensors = tiny_tensors(spec);
  mark_token_zero(spec, *tensors);
  tensors->values("model.layers.0.self_attn.v_proj.weight")[0] = weight;
  Player player(spec, *tensors);
  const Answers clean = player.play(kWithContexts);
  for (const std::vector<double>& row : joined(clean)) ASSERT_FALSE(row.empty());

  // Attention is split for the first of these, and whole for the second.
  for (const int request : {0, 2}) {
    constexpr int kGoodSteps = 2;
    Script script = kWithContexts;
    script.marked_request = request, script.marked_position = script.contexts[request] + kGoodSteps;
    Answers expected = clean;
    std::ranges::fill(std::span(expected[request]).subspan(kGoodSteps), std::vector<double>{});
    EXPECT_TRUE(player.play(script) == expected) << "request " << request;
  }
  EXPECT_TRUE(player.play(kWithContexts) == clean);
}

TEST_F(GpuPersistent, AnOverflowFailsItsRequestAloneAndLeavesNoTrace) {
  check_overflow(DType::kFloat16, 60000);
  check_overflow(DType::kBFloat16, 1e33F);  // Only the squares of a norm overflow.
}

TEST_F(GpuPersistent, SaysWhyItCannotStart) {
  if (!runs(gpu::KernelSet::kHopper)) GTEST_SKIP() << "only Hopper has a persistent kernel";
  const TinySpec spec = small(DType::kBFloat16);
  EXPECT_THAT(Player(spec, *tiny_tensors(spec)).notices(), testing::IsEmpty());

  gpu::persistent::ModelKernel model{.heads = {.heads = 2, .kv_heads = 1, .head_dim = 64}, .hidden_size = 128};
  EXPECT_EQ(model.obstacle(stream()), "");

  // Waiting for a stream ruins its capture, and CUDA then refuses every launch on it.
  ASSERT_EQ(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeRelaxed), cudaSuccess);
  EXPECT_NE(cudaStreamSynchronize(stream()), cudaSuccess);
  EXPECT_THAT(model.obstacle(stream()), testing::HasSubstr("launching a kernel"));
  cudaGraph_t graph = nullptr;
  EXPECT_NE(cudaStreamEndCapture(stream(), &graph), cudaSuccess);
  cudaGetLastError();

  model.hidden_size =
      (context().device().multiprocessors + 1) * gpu::persistent::kPrologueWarps * gpu::persistent::kPartChannels;
  EXPECT_THAT(model.obstacle(stream()), testing::HasSubstr("multiprocessors"));
}

TEST_F(GpuPersistent, TwoBackEndsDecodeAtOnce) {
  const TinySpec spec = small(DType::kBFloat16);
  const auto tensors = tiny_tensors(spec);
  const Script script = changing_batches(1000);
  const Answers alone = Player(spec, *tensors).play(script);
  Player first(spec, *tensors);
  Player second(spec, *tensors);
  for (int round = 0; round < 2; ++round) {
    auto other = std::async(std::launch::async, [&] { return second.play(script); });
    EXPECT_TRUE(first.play(script) == alone);
    EXPECT_TRUE(other.get() == alone);
  }
}

TEST_F(GpuPersistent, RepeatsItselfForAHundredThousandSteps) {
  const TinySpec spec = small(DType::kBFloat16);
  const Script script = changing_batches(1000);
  Player player(spec, *tiny_tensors(spec));
  const Answers first = player.play(script);
  for (const std::vector<double>& row : joined(first)) ASSERT_EQ(row.size(), 1);
  for (std::size_t steps = script.batches.size(); steps < 100'000; steps += script.batches.size())
    ASSERT_TRUE(player.play(script) == first) << "after " << steps << " steps";
}

}  // namespace
}  // namespace halfweight::test
