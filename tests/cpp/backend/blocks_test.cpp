// The parts of a model, as calibration runs them.
#include <numeric>

#include "backend/harness.h"
#include "backend/pruning.h"
#include "support/tiny_model.h"

namespace halfweight::test {
namespace {

class Blocks : public DeviceTest {};

Rows to_rows(std::span<const float> values, std::size_t width) {
  Rows rows;
  for (; !values.empty(); values = values.subspan(width)) rows.emplace_back(values.begin(), values.begin() + width);
  return rows;
}

Rows empty_taps(const Plan& plan) {
  Rows taps;
  for (const PlannedMatrix& matrix : plan.matrices) taps.emplace_back(matrix.columns);
  return taps;
}

/// Sequences of the given lengths go through a model's second block, the first sequence in two calls.
void check(Device device, const TinySpec& spec, const std::vector<int>& lengths) {
  const Plan plan = block_plans(tiny_plan(spec)).at(1);
  const auto tensors = tiny_tensors(spec);
  const std::size_t hidden = spec.hidden_size;
  const int tokens = std::reduce(lengths.begin(), lengths.end());
  const int slots = static_cast<int>(lengths.size());
  constexpr int kPagesEach = 512 / kPageTokens;
  const auto runner = make_calibration_runner(
      device, plan, *tensors, {.max_slots = slots, .max_tokens = tokens, .max_samples = slots, .max_positions = 512},
      slots * kPagesEach);
  std::vector<int> pages(lengths.size() * kPagesEach);
  std::iota(pages.rbegin(), pages.rend(), 0);
  std::vector<Segment> segments(slots);
  for (std::size_t i = 0; i < segments.size(); ++i) {
    segments[i] = {.slot = static_cast<int>(i),
                   .count = lengths[i],
                   .pages = std::span(pages).subspan(i * kPagesEach, kPagesEach)};
  }

  std::mt19937 random(3);
  std::normal_distribution<float> normal;
  std::vector<float> input(tokens * hidden);
  std::ranges::generate(input, [&] { return normal(random); });

  std::vector<float> whole = input;
  runner->run({.segments = segments}, whole, {});

  const auto workbench = pruning::make_workbench(device);
  const auto in_two_calls = [&](std::span<float> residual, std::span<Tap* const> taps) {
    constexpr int kFirstCall = 5;
    Segment start = segments[0];
    start.count = kFirstCall;
    runner->run({.segments = {start}}, residual.first(kFirstCall * hidden), taps);
    std::vector<Segment> rest = segments;
    rest[0].position += kFirstCall;
    rest[0].count -= kFirstCall;
    runner->run({.segments = rest}, residual.subspan(kFirstCall * hidden), taps);
  };
  std::vector<float> residual = input;
  const auto squares_from = [&](const auto& make_tap) {
    std::vector<std::unique_ptr<Tap>> owned;
    std::vector<Tap*> taps;
    taps.reserve(plan.matrices.size());
    for (const PlannedMatrix& matrix : plan.matrices) {
      taps.push_back(owned.emplace_back(make_tap(matrix.columns)).get());
    }
    in_two_calls(residual, taps);
    Rows squares;
    for (const Tap* tap : taps) squares.push_back(tap->squares());
    return squares;
  };
  const Rows taps = squares_from([&](int columns) { return workbench->make_tap(columns); });
  const Rows diagonals = squares_from([&](int columns) { return workbench->make_hessian(columns); });
  EXPECT_EQ(residual, input);
  in_two_calls(residual, {});

  const auto expected = [&](Rounding rounding, Rows& expected_taps) {
    const Reference reference(plan, *tensors, rounding);
    Rows rows;
    for (const int length : lengths) {
      const auto sequence = std::span(input).subspan(rows.size() * hidden, length * hidden);
      std::ranges::move(reference.run_blocks(to_rows(sequence, hidden), &expected_taps), std::back_inserter(rows));
    }
    return rows;
  };
  Rows exact_taps = empty_taps(plan);
  Rows rounded_taps = empty_taps(plan);
  const Rows exact = expected(Rounding::kNone, exact_taps);
  const Rows rounded = expected(Rounding::kHalf, rounded_taps);
  expect_within_rounding(to_rows(residual, hidden), exact, rounded);
  expect_within_rounding(to_rows(whole, hidden), exact, rounded);
  for (std::size_t i = 0; i < taps.size(); ++i) {
    SCOPED_TRACE(text("tap ", i));
    expect_within_rounding({taps[i]}, {exact_taps[i]}, {rounded_taps[i]});
    expect_within_rounding({diagonals[i]}, {exact_taps[i]}, {rounded_taps[i]});
  }
}

TEST_P(Blocks, RaggedSequences) { check(GetParam(), {.family = "qwen3"}, {40, 2, 133, 16}); }

TEST_P(Blocks, FewTokens) { check(GetParam(), {.family = "qwen2", .dtype = DType::kFloat16, .sparsity = 0}, {6}); }

TEST_P(Blocks, LayerNormAndRelu) { check(GetParam(), {.family = "opt", .dtype = DType::kFloat16}, {40, 19}); }

TEST_P(Blocks, PostNorm) { check(GetParam(), {.family = "opt", .extra_config = kLikeOpt350m}, {40, 19}); }

TEST_P(Blocks, FusedTensors) { check(GetParam(), {.family = "chatglm", .dtype = DType::kFloat16}, {40, 19}); }

TEST_P(Blocks, ManyTokensOfOddWidth) {
  check(GetParam(), {.dtype = DType::kFloat16, .hidden_size = 139, .head_dim = 20, .ffn_size = 277, .biases = true},
        {256, 300, 129});
}

TEST_P(Blocks, TheEmbeddingByItself) {
  for (const TinySpec& spec : {TinySpec{.hidden_size = 139}, TinySpec{.family = "opt"},
                               TinySpec{.family = "opt", .extra_config = kLikeOpt350m}}) {
    SCOPED_TRACE(text(spec.family, " ", spec.extra_config));
    const Plan plan = embedding_plan(tiny_plan(spec));
    const auto tensors = tiny_tensors(spec);
    const std::vector pages{0};
    const Step step{.segments = {{.count = 5, .pages = pages}}, .tokens = {7, 199, 0, 7, 42}};
    std::vector<float> residual(step.tokens.size() * spec.hidden_size, NAN);
    make_calibration_runner(GetParam(), plan, *tensors,
                            {.max_slots = 1, .max_tokens = 5, .max_samples = 1, .max_positions = 5}, 1)
        ->run(step, residual, {});
    const Rows expected = Reference(plan, *tensors, Rounding::kNone).embed(step.tokens);
    for (std::size_t i = 0; i < residual.size(); ++i) {
      ASSERT_NEAR(residual[i], expected[i / spec.hidden_size][i % spec.hidden_size], 1e-5) << i;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Backend, Blocks, all_devices(), device_label);

}  // namespace
}  // namespace halfweight::test
