// Routing and the grouped GEMMs against float64. Each stage is checked on the inputs that the GPU gave it.
#include <atomic>
#include <map>
#include <utility>

#include "backend/gpu/kernels/elementwise/elementwise.h"
#include "backend/gpu/kernels/experts/share.h"
#include "base/parallel.h"
#include "gpu/fixture.h"
#include "gpu/mixture_rig.h"

namespace halfweight::test {
namespace {

using gpu::DeviceBuffer;
using gpu::pitch_of;
using gpu::row_at;

TEST(GroupedShare, TakesEveryItemOnceAndCollectsEverySum) {
  for (const auto& [items_per_band, blocks] : {std::pair{1, 132}, {6, 132}, {16, 66}, {23, 132}, {112, 7}}) {
    for (int bands = 1; bands < 3 * blocks; bands += bands < 50 ? 1 : 11) {
      SCOPED_TRACE(text(bands, " bands of ", items_per_band, " on ", blocks));
      std::vector<int> taken(static_cast<std::size_t>(bands) * items_per_band);
      std::map<int, std::vector<int>> senders;
      std::map<int, std::vector<int>> awaited;
      std::vector<int> loads;
      for (int split = 0; split < blocks; ++split) {
        const gpu::grouped::Share share(bands, items_per_band, blocks, blocks, split);
        loads.push_back(share.items());
        for (int item = 0; item < share.items(); item += share.position(item).run) {
          const auto [band, column, run] = share.position(item);
          for (int i = item; i < item + run; ++i) {
            ASSERT_EQ(share.position(i).band, band);
            ++taken.at((band * items_per_band) + share.position(i).column);
          }
          if (column > 0) senders[band].push_back(split);
          ASSERT_TRUE(column == 0 || item == 0) << "a block has one mailbox";
          for (int i = 1; column == 0 && i <= share.senders(band); ++i) awaited[band].push_back(split + i);
        }
      }
      ASSERT_EQ(std::ranges::count(taken, 1), std::ssize(taken));
      ASSERT_EQ(senders, awaited);
      ASSERT_LE(std::ranges::max(loads) - std::ranges::min(loads), 1);
    }
  }
}

TEST(RoutingShape, BoundsTheChunks) {
  // Three experts with a full chunk and one more row each, and so two chunks.
  EXPECT_EQ((gpu::RoutingShape{.tokens = 17, .experts = 3, .chosen = 3, .chunk_rows = 16}.most_chunks()), 6);
  EXPECT_EQ((gpu::RoutingShape{.tokens = 1, .experts = 128, .chosen = 8, .chunk_rows = 16}.most_chunks()), 8);
}

struct Case {
  gpu::MixtureShape shape;
  Coding coding{named("bitmap12"), DType::kBFloat16};
  Activation activation = Activation::kSwiGlu;
  ExpertWeighting weighting = ExpertWeighting::kSoftmaxOfChosen;
  bool has_biases = true;
  /// The router's bias sends every token to the last expert, and none to the first. The last then has all the weight.
  bool is_skewed = false;
};

double activated(Activation activation, double gate, double up) {
  if (activation == Activation::kSwiGlu) return gate / (1 + std::exp(-gate)) * up;
  const double limit = kClampedSwiGluLimit;
  gate = std::min(gate, limit);
  return gate / (1 + std::exp(-kClampedSwiGluSlope * gate)) * (std::clamp(up, -limit, limit) + 1);
}

/// What the GPU left of one step.
struct Outcome {
  std::vector<float> x;
  std::vector<std::uint16_t> experts;
  std::vector<float> weights;
  /// Each choice's row. It is empty if the step had no sort, and so has a row for each choice in their own order.
  std::vector<int> rows;
  std::vector<float> activations;
  std::vector<float> result;
  /// Whether the result was left in bfloat16.
  bool is_rounded = false;

  bool operator==(const Outcome&) const = default;
};

class Rig {
 public:
  /// A bias of the router that outweighs its other terms.
  static constexpr float kPull = 1000;

  Rig(const Case& given, int max_tokens, gpu::Stream stream)
      : case_(given),
        shape_(given.shape),
        pitch_(pitch_of(shape_.hidden_size)),
        stream_(stream),
        router_(1, pitch_of(shape_.experts), shape_.hidden_size, {gpu::kRouterCodec, dtype()}, given.has_biases,
                stream),
        up_(shape_.experts, 2 * pitch_of(shape_.width), shape_.hidden_size, given.coding, given.has_biases, stream),
        down_(shape_.experts, pitch_, shape_.width, given.coding, given.has_biases, stream),
        memory_(stream.device(), std::array{shape_}, max_tokens),
        runner_(*stream.context, std::array{gpu::GemmUse{router_.loaded.packed.shape(), max_tokens}}),
        x_(static_cast<std::size_t>(max_tokens) * pitch_),
        result_(x_.size()) {
    if (!given.is_skewed) return;
    router_.bias[0] = -kPull, router_.bias[shape_.experts - 1] = kPull;
    router_.loaded.bias = gpu::upload(router_.bias, stream);
  }

  [[nodiscard]] std::vector<float> random_residual(int tokens) const {
    std::mt19937 random(tokens);
    std::vector<float> residual(static_cast<std::size_t>(tokens) * pitch_);
    for (int i = 0; i < std::ssize(residual); ++i) {
      if (i % pitch_ < shape_.hidden_size) residual[i] = std::normal_distribution<float>()(random);
    }
    return residual;
  }

  /// The `residual` has rows after the first `tokens` if the step is padded.
  [[nodiscard]] Outcome run(const std::vector<float>& residual, int tokens, bool is_tapped = false) const {
    const int padded = static_cast<int>(residual.size()) / pitch_;
    std::vector<gpu::TokenRow> step_rows(tokens, {.kind = gpu::RowKind::kDecode});
    step_rows.resize(padded);
    // So small a weight lets float16 hold every expert's output.
    std::vector<float> norm_weight(shape_.hidden_size, dtype() == DType::kFloat16 ? 0x1p-7F : 0x1p-3F);
    norm_weight.resize(pitch_);
    const auto device_rows = gpu::upload(step_rows, stream_);
    const auto device_residual = gpu::upload(residual, stream_);
    const auto device_weight = gpu::upload(norm_weight, stream_);
    const gpu::ExpertWorkspace& workspace = memory_.workspace();
    // This gives NaNs or huge values, which do not pass for empty mailboxes.
    const auto spoil = [&](void* memory, std::size_t bytes) {
      gpu::check(cudaMemsetAsync(memory, 0x7F, bytes, stream_), "testing");
    };
    const std::size_t choices = static_cast<std::size_t>(tokens) * shape_.chosen;
    spoil(workspace.rows, choices * pitch_ * sizeof(Half));
    spoil(workspace.activations, choices * pitch_of(shape_.width) * sizeof(Half));
    spoil(workspace.sums, residual.size() * sizeof(float));

    const gpu::Mixture mixture{{0, shape_.experts, shape_.chosen, case_.weighting},
                               case_.activation,
                               shape_.hidden_size,
                               &router_.loaded,
                               &up_.loaded,
                               &down_.loaded};
    const gpu::NormArguments norm{.residual = device_residual.data(),
                                  .hidden_size = shape_.hidden_size,
                                  .dtype = dtype(),
                                  .weight = device_weight.data(),
                                  .out = x_.data()};
    const gpu::MixtureInput input{x_.data(), padded, device_rows.data(), is_tapped};
    const gpu::PartialSums sums = launch_mixture(mixture, input, norm, memory_, runner_, stream_);
    gpu::launch_sum(sums, tokens, result_.data(), stream_);
    const std::size_t values = static_cast<std::size_t>(tokens) * pitch_;
    const bool sorts = gpu::lower_mixture(mixture, input, workspace).route.args.sorts;
    return {.x = widen(gpu::download(x_.data(), values, stream_)),
            .experts = gpu::download(workspace.routing.experts, choices, stream_),
            .weights = gpu::download(workspace.routing.weights, choices, stream_),
            .rows = sorts ? gpu::download(workspace.routing.rows, choices, stream_) : std::vector<int>{},
            .activations = widen(gpu::download(workspace.activations, choices * pitch_of(shape_.width), stream_)),
            .result = gpu::download(result_.data(), values, stream_),
            .is_rounded = sums.schedule.sum_type == DType::kBFloat16};
  }

  void check(int tokens) const {
    SCOPED_TRACE(text(tokens, " tokens"));
    const std::vector<float> residual = random_residual(tokens);
    const Outcome outcome = run(residual, tokens);
    std::vector<int> order(outcome.rows.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int choice) { return outcome.experts[choice]; });
    for (int row = 0; row < std::ssize(order); ++row) ASSERT_EQ(outcome.rows[order[row]], row);

    std::atomic<int> choices = 0;
    std::atomic<int> activations = 0;
    std::atomic<int> results = 0;
    // Of a large step, each token has only some of its channels checked.
    const int stride = 1 + static_cast<int>(std::int64_t{tokens} * shape_.chosen * shape_.width * pitch_ >> 24U);
    parallel_for(tokens, [&](std::int64_t token) {
      choices += wrong_choices(outcome, static_cast<int>(token));
      activations += wrong_activations(outcome, static_cast<int>(token), stride);
      results += wrong_results(outcome, static_cast<int>(token), stride);
    });
    EXPECT_EQ(choices, 0);
    EXPECT_EQ(activations, 0);
    EXPECT_EQ(results, 0);
    EXPECT_TRUE(run(residual, tokens) == outcome) << "repeated";
  }

  [[nodiscard]] const gpu::ExpertWorkspace& workspace() const { return memory_.workspace(); }
  [[nodiscard]] std::vector<float> widen(const std::vector<Half>& values) const {
    std::vector<float> wide(values.size());
    std::ranges::transform(values, wide.begin(), [&](Half value) { return to_float(value, dtype()); });
    return wide;
  }

 private:
  [[nodiscard]] DType dtype() const { return case_.coding.dtype; }
  /// How far rounding to the 16-bit type may move a value.
  [[nodiscard]] double rounding(double value) const {
    return 0x1p-24 + (std::abs(value) * (dtype() == DType::kBFloat16 ? 0x1p-8 : 0x1p-11));
  }

  [[nodiscard]] int wrong_choices(const Outcome& outcome, int token) const {
    std::vector<double> logits;
    double error = 0;
    for (int expert = 0; expert < shape_.experts; ++expert) {
      const RandomStack::Sum logit = router_.multiply(0, expert, row_at(outcome.x.data(), token, pitch_));
      logits.push_back(logit.value);
      error = std::max(error, 2 * logit.error);
    }
    std::vector<double> sorted = logits;
    std::ranges::sort(sorted, std::greater{});
    double total = 0;
    for (int rank = 0; rank < (case_.weighting == ExpertWeighting::kSoftmaxOfAll ? shape_.experts : shape_.chosen);
         ++rank) {
      total += std::exp(sorted[rank] - sorted[0]);
    }
    int wrong = 0;
    double previous = 0;
    for (int slot = 0; slot < shape_.chosen; ++slot) {
      const int choice = (token * shape_.chosen) + slot;
      const double weight = std::exp(sorted[slot] - sorted[0]) / total;
      double& logit = logits.at(outcome.experts[choice]);
      if (!(std::abs(logit - sorted[slot]) <= error)) ++wrong;
      if (!(std::abs(outcome.weights[choice] - weight) <= 1e-30 + (weight * (2 * error + 1e-5)))) ++wrong;
      if (slot > 0 && logit == previous && outcome.experts[choice] < outcome.experts[choice - 1]) ++wrong;
      previous = std::exchange(logit, NAN);  // No expert may be chosen twice.
    }
    return wrong;
  }

  [[nodiscard]] const float* activations_of(const Outcome& outcome, int choice) const {
    return row_at(outcome.activations.data(), outcome.rows.empty() ? choice : outcome.rows[choice],
                  pitch_of(shape_.width));
  }

  [[nodiscard]] int wrong_activations(const Outcome& outcome, int token, int stride) const {
    const float* const x = row_at(outcome.x.data(), token, pitch_);
    int wrong = 0;
    for (int choice = token * shape_.chosen; choice < (token + 1) * shape_.chosen; ++choice) {
      for (int channel = choice % stride; channel < shape_.width; channel += stride) {
        const auto gate = up_.multiply(outcome.experts[choice], gpu::gate_row(channel), x);
        const auto up = up_.multiply(outcome.experts[choice], gpu::gate_row(channel) + gpu::kGatedRows, x);
        const double expected = activated(case_.activation, gate.value, up.value);
        const double error = (2 * gate.error * (std::abs(up.value) + 1)) + (up.error * std::abs(gate.value));
        if (!(std::abs(activations_of(outcome, choice)[channel] - expected) <= error + (1.1 * rounding(expected))))
          ++wrong;
      }
    }
    return wrong;
  }

  [[nodiscard]] int wrong_results(const Outcome& outcome, int token, int stride) const {
    int wrong = 0;
    for (int channel = token % stride; channel < shape_.hidden_size; channel += stride) {
      double expected = 0;
      double error = 1e-30;
      for (int choice = token * shape_.chosen; choice < (token + 1) * shape_.chosen; ++choice) {
        const auto output = down_.multiply(outcome.experts[choice], channel, activations_of(outcome, choice));
        expected += outcome.weights[choice] * output.value;
        error += outcome.weights[choice] * (output.error + (1.1 * rounding(output.value)));
      }
      if (outcome.is_rounded) error += 1.1 * rounding(expected);
      if (!(std::abs(row_at(outcome.result.data(), token, pitch_)[channel] - expected) <= error)) ++wrong;
    }
    return wrong;
  }

  Case case_;
  gpu::MixtureShape shape_;
  int pitch_;
  gpu::Stream stream_;
  RandomStack router_;
  RandomStack up_;
  RandomStack down_;
  gpu::ExpertMemory memory_;
  gpu::GemmRunner runner_;
  DeviceBuffer<Half> x_;
  DeviceBuffer<float> result_;
};

class GpuExperts : public GpuTest {
 protected:
  void check(const Case& given, std::initializer_list<int> steps) const {
    SCOPED_TRACE(text(given.shape.experts, " experts of ", given.shape.hidden_size, " x ", given.shape.width));
    const Rig rig(given, std::max(steps), stream());
    for (const int tokens : steps) rig.check(tokens);
  }
};

class GpuExpertCodecs : public GpuExperts, public testing::WithParamInterface<Coding> {};

// No size is a multiple of a tile. The steps reach every size of chunk, and every width within one.
TEST_P(GpuExpertCodecs, MatchFloat64) {
  check({.shape = {.experts = 11, .chosen = 3, .hidden_size = 416, .width = 160}, .coding = GetParam()},
        {1, 5, 17, 60, 290, 700});
}

INSTANTIATE_TEST_SUITE_P(, GpuExpertCodecs, testing::ValuesIn(every_coding()),
                         [](const auto& info) { return label(info.param); });

TEST_F(GpuExperts, TakeMoreBandsThanBlocks) {
  check({.shape = {.experts = 128, .chosen = 8, .hidden_size = 1024, .width = 256}, .has_biases = false},
        {1, 2, 16, 32, 64, 300, 2048});
}

// In the fused kernel, a row of tiles is shared within a block and between blocks, and a block has several chunks.
TEST_F(GpuExperts, ShareFewTokensAmongAllBlocks) {
  check({.shape = {.experts = 9, .chosen = 8, .hidden_size = 2048, .width = 768}}, {1, 2, 16});
  check({.shape = {.experts = 9, .chosen = 3, .hidden_size = 1000, .width = 384}}, {1, 4});
  check({.shape = {.experts = 40, .chosen = 12, .hidden_size = 200, .width = 1100}}, {1, 16});
}

TEST_F(GpuExperts, GiveAPopularExpertSeveralChunks) {
  check({.shape = {.experts = 40, .chosen = 4, .hidden_size = 256, .width = 128}, .is_skewed = true}, {9, 25, 32});
}

TEST_F(GpuExperts, TakeExpertsTooWideForTheFusedKernel) {
  check({.shape = {.experts = 4, .chosen = 2, .hidden_size = 256, .width = 3200}}, {1, 6});
}

TEST_F(GpuExperts, TakeFewLargeExperts) {
  check({.shape = {.experts = 8, .chosen = 2, .hidden_size = 4096, .width = 640},
         .coding = {named("dense12"), DType::kBFloat16}},
        {1, 9, 100, 600});
}

TEST_F(GpuExperts, ClampTheirActivations) {
  check({.shape = {.experts = 5, .chosen = 4, .hidden_size = 2880, .width = 192},
         .activation = Activation::kClampedSwiGlu},
        {1, 7, 200});
}

TEST_F(GpuExperts, TakeTheSmallestAndLargestRouters) {
  check({.shape = {.experts = 1, .chosen = 1, .hidden_size = 20, .width = 12}, .has_biases = false}, {1, 3, 500});
  check({.shape = {.experts = 7, .chosen = 7, .hidden_size = 100, .width = 36}}, {1, 40});
  check({.shape = {.experts = 300, .chosen = 10, .hidden_size = 64, .width = 32},
         .weighting = ExpertWeighting::kSoftmaxOfAll},
        {1, 12, 150});
  check({.shape = {gpu::kMaxExperts, gpu::kMaxChosen, 64, 32}, .has_biases = false}, {1, 33, 1200});
}

const Case kSmallCase{.shape = {.experts = 16, .chosen = 4, .hidden_size = 256, .width = 128}, .is_skewed = true};

TEST_F(GpuExperts, TakeAnExpertWithEveryTokenAndOneWithNone) { check(kSmallCase, {1, 16, 17, 64, 65, 193, 3000}); }

TEST_F(GpuExperts, IgnoreWhatPadsAStep) {
  const Rig rig(kSmallCase, 96, stream());
  for (const auto& [tokens, padded] : {std::pair{9, 16}, {70, 96}}) {
    std::vector<float> residual = rig.random_residual(padded);
    const Outcome outcome = rig.run(residual, tokens);
    std::fill(residual.begin() + (std::ptrdiff_t{tokens} * kSmallCase.shape.hidden_size), residual.end(), NAN);
    EXPECT_TRUE(rig.run(residual, tokens) == outcome);
    if (outcome.rows.empty()) continue;
    EXPECT_EQ(gpu::download(rig.workspace().routing.first_rows, 17, stream()).back(), 4 * tokens);
  }
}

TEST_F(GpuExperts, KeepANanToItsOwnToken) {
  const Rig rig(kSmallCase, 200, stream());
  for (const int tokens : {1, 6, 200}) {
    std::vector<float> residual = rig.random_residual(tokens);
    residual[0] = NAN;
    const std::vector<float> result = rig.run(residual, tokens).result;
    const auto others = result.begin() + kSmallCase.shape.hidden_size;
    EXPECT_TRUE(std::all_of(result.begin(), others, [](float value) { return std::isnan(value); }));
    EXPECT_TRUE(std::all_of(others, result.end(), [](float value) { return std::isfinite(value); }));
  }
}

TEST_F(GpuExperts, TellCalibrationEachExpertsRows) {
  const Rig rig(kSmallCase, 50, stream());
  for (const int tokens : {1, 50}) {
    const Outcome outcome = rig.run(rig.random_residual(tokens), tokens, true);
    const std::vector<int> first_rows = gpu::download(rig.workspace().routing.first_rows, 17, stream());
    EXPECT_EQ(first_rows[1], 0);
    EXPECT_EQ(first_rows[16] - first_rows[15], tokens);
    for (std::size_t choice = 0; choice < outcome.rows.size(); ++choice) {
      EXPECT_GE(outcome.rows[choice], first_rows[outcome.experts[choice]]);
      EXPECT_LT(outcome.rows[choice], first_rows[outcome.experts[choice] + 1]);
    }
  }
}

}  // namespace
}  // namespace halfweight::test
