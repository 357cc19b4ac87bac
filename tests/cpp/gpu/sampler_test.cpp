#include "backend/gpu/kernels/sampling/device_sampler.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "backend/gpu/runtime/graph.h"
#include "gpu/fixture.h"
#include "sampling/random_samples.h"
#include "sampling/sampler.h"

namespace halfweight::gpu {
namespace {

constexpr int kSlots = 8;

void expect_same(const Logprob& ours, const Logprob& host) {
  EXPECT_EQ(ours.token, host.token);
  EXPECT_EQ(ours.rank, host.rank);
  EXPECT_NEAR(ours.logprob, host.logprob, 1e-5 * (1 - host.logprob));
}

/// Both samplers, given the same work. The parameter is the vocabulary's size.
class DeviceSampler : public test::GpuTest, public testing::WithParamInterface<int> {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (IsSkipped()) return;
    logits_ = DeviceBuffer<float>(kSlots * stride());
    samples_ = DeviceBuffer<SampleRequest>(kSlots);
    results_ = PinnedBuffer<DeviceResult>(kSlots);
    reset(GetParam());
  }

  void reset(int token_count) {
    device_.emplace(GetParam(), token_count, kSlots, kSlots);
    host_.emplace(GetParam(), token_count, kSlots);
  }

  void set_history(const History& history) {
    device_->set_history(history, stream());
    host_->set_history(history);
  }

  void set_masks(std::vector<std::uint32_t> masks) {
    masks_ = std::move(masks);
    device_masks_ = upload(masks_, stream());
  }

  /// Rows are unaligned, with NaN between them.
  static std::size_t stride() { return GetParam() + 3; }

  static std::vector<float> random_rows(std::mt19937& random) {
    std::vector<float> rows(kSlots * stride(), NAN);
    for (int i = 0; i < kSlots; ++i) std::ranges::copy(test::random_logits(random, GetParam()), &rows[i * stride()]);
    return rows;
  }

  static std::vector<SampleRequest> random_draws(std::mt19937& random) {
    std::vector<SampleRequest> samples;
    for (int i = 0; i < kSlots; ++i) samples.emplace_back(test::random_draw(random)).slot = kSlots - 1 - i;
    return samples;
  }

  void launch(int count) {
    device_->launch(logits_.data(), stride(), samples_.data(), count, results_.data(), stream(), device_masks_.data());
  }

  /// Later comparisons replay this graph.
  void capture() {
    graph_.emplace(stream(), [&] { launch(kSlots); });
  }

  void compare(const std::vector<float>& rows, const std::vector<SampleRequest>& samples) {
    constexpr Token kUntouched = -7;
    std::fill_n(results_.data(), kSlots, DeviceResult{.token = kUntouched});
    copy(logits_.data(), rows.data(), rows.size(), stream());
    copy(samples_.data(), samples.data(), samples.size(), stream());
    if (graph_) {
      graph_->launch(stream());
    } else {
      launch(static_cast<int>(samples.size()));
    }
    const std::vector<Token> last_drawn = download(device_->last_drawn(), kSlots, stream());

    for (std::size_t i = 0; i < samples.size(); ++i) {
      SCOPED_TRACE(testing::Message() << "sample " << i << ", top-k " << samples[i].top_k << ", top-p "
                                      << samples[i].top_p << ", temperature " << samples[i].temperature);
      if (samples[i].slot < 0) {
        EXPECT_EQ(results_.data()[i].token, kUntouched);
        continue;
      }
      const SampleResult ours = to_result(results_.data()[i], samples[i]);
      SampleResult host =
          host_->sample(&rows[i * stride()], stride(), std::span(&samples[i], 1), masks_.data()).front();
      if (samples[i].top > kMaxDeviceTop) host.logprobs.top.clear();
      EXPECT_EQ(ours.finite, host.finite);
      expect_same(ours.logprobs.chosen, host.logprobs.chosen);
      ASSERT_EQ(ours.logprobs.top.size(), host.logprobs.top.size());
      for (std::size_t j = 0; j < host.logprobs.top.size(); ++j)
        expect_same(ours.logprobs.top[j], host.logprobs.top[j]);
    }
    for (int slot = 0; slot < kSlots; ++slot) EXPECT_EQ(last_drawn[slot], host_->last_drawn(slot));
  }

 private:
  DeviceBuffer<float> logits_;
  DeviceBuffer<SampleRequest> samples_;
  PinnedBuffer<DeviceResult> results_;
  std::vector<std::uint32_t> masks_;
  DeviceBuffer<std::uint32_t> device_masks_;
  std::optional<Sampler> device_;
  std::optional<sampling::Sampler> host_;
  std::optional<Graph> graph_;
};

TEST_P(DeviceSampler, DrawsWhatTheHostDraws) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 12; ++trial) {
    const std::vector<float> rows = random_rows(random);
    compare(rows, random_draws(random));
  }
}

TEST_P(DeviceSampler, ScoresLikeTheHostWithAndWithoutPaddingIds) {
  std::mt19937 random(2);
  for (const int token_count : {GetParam(), GetParam() / 2}) {
    reset(token_count);
    std::vector<SampleRequest> samples = random_draws(random);
    for (int i = 0; i < kSlots; ++i) {
      samples[i].top = std::min(GetParam(), std::array{0, 1, kMaxDeviceTop, kMaxDeviceTop + 1}[i / 2]);
      if (i % 2 == 1) samples[i].target = static_cast<Token>(random() % GetParam());
    }
    compare(random_rows(random), samples);
  }
}

TEST_P(DeviceSampler, KeepsHistoriesLikeTheHost) {
  std::mt19937 random(3);
  const std::vector<float> rows = random_rows(random);
  for (const int length : {3000, 0, 5}) {
    std::vector<SampleRequest> samples = random_draws(random);
    for (SampleRequest& sample : samples) {
      History history{.slot = sample.slot};
      for (int i = 0; i < length; ++i) {
        (i % 2 == 0 ? history.prompt : history.output).push_back(static_cast<Token>(random() % GetParam()));
      }
      set_history(history);
      sample.presence_penalty = test::one_of(random, {0.0F, -1.0F, 1.5F});
      sample.frequency_penalty = test::one_of(random, {0.0F, -0.3F, 0.7F});
      sample.repetition_penalty = test::one_of(random, {1.0F, 0.8F, 1.3F});
    }
    for (int step = 0; step < 3; ++step) {
      compare(rows, samples);
      for (SampleRequest& sample : samples) ++sample.position;
    }
  }
}

TEST_P(DeviceSampler, MasksAndBiasesLikeTheHost) {
  std::mt19937 random(6);
  const auto any_token = [&] { return static_cast<Token>(random() % GetParam()); };
  const int words = mask_words(GetParam());
  for (const int count : {1, 5, 1000, 50'000}) {
    std::vector<SampleRequest> samples = random_draws(random);
    std::vector<std::uint32_t> masks(static_cast<std::size_t>(kSlots) * words);
    for (SampleRequest& sample : samples) {
      History history{.slot = sample.slot, .prompt = {any_token()}};
      for (int i = 0; i < count; ++i) {
        const auto token = static_cast<unsigned>(any_token());
        masks[(sample.slot * words) + (token / kMaskWordBits)] |= 1U << (token % kMaskWordBits);
        if (i < 1000) history.logit_bias.emplace_back(any_token(), test::one_of(random, {-100.0F, 0.3F, 7.0F}));
      }
      set_history(history);
      sample.mask = sample.slot % 4 == 0 ? kNoMask : sample.slot * words;
      sample.biased = sample.slot % 2 == 0;
      sample.repetition_penalty = sample.biased ? test::one_of(random, {1.0F, 1.3F}) : 1;
      sample.top = 1;
    }
    set_masks(masks);
    const std::vector<float> rows = random_rows(random);
    compare(rows, samples);
    compare(rows, samples);
  }
}

TEST_P(DeviceSampler, BarsEndingsLikeTheHost) {
  std::mt19937 random(7);
  const std::vector<float> rows = random_rows(random);
  set_masks(std::vector<std::uint32_t>(mask_words(GetParam()), ~1U));
  std::vector<SampleRequest> samples = random_draws(random);
  for (int i = 0; i < kSlots; ++i) {
    // The likeliest tokens are the endings, so that barring them changes the draw.
    History history{.slot = samples[i].slot};
    const std::span<const float> row(&rows[i * stride()], GetParam());
    for (const Logprob& entry : sampling::top_logprobs(row, std::min(GetParam() / 2, 500))) {
      history.endings.push_back(entry.token);
    }
    history.logit_bias = {{history.endings.back(), 100.0F}};
    set_history(history);
    samples[i].biased = i % 2 == 0;
    samples[i].mask = i % 4 == 0 ? 0 : kNoMask;
    samples[i].frequency_penalty = i % 4 == 2 ? 0.5F : 0;
    samples[i].top = 1;
  }
  for (const bool bars : {true, true, false}) {
    for (SampleRequest& sample : samples) {
      sample.bars_endings = bars;
      ++sample.position;
    }
    compare(rows, samples);
  }
}

TEST_P(DeviceSampler, ANonFiniteRowFailsAlone) {
  std::mt19937 random(4);
  std::vector<float> rows = random_rows(random);
  rows[0] = NAN;
  rows[(2 * stride()) + GetParam() - 1] = INFINITY;
  rows[(4 * stride()) + (GetParam() / 2)] = -INFINITY;
  std::vector<SampleRequest> samples = random_draws(random);
  for (SampleRequest& sample : samples) sample.top = 2;
  compare(rows, samples);
}

TEST_P(DeviceSampler, ReplaysAsAGraphAndSkipsPadding) {
  std::mt19937 random(5);
  capture();
  for (const int used : {kSlots, 3, 0}) {
    std::vector<SampleRequest> samples = random_draws(random);
    for (int i = used; i < kSlots; ++i) samples[i].slot = -1;
    compare(random_rows(random), samples);
  }
}

INSTANTIATE_TEST_SUITE_P(Vocabularies, DeviceSampler, testing::Values(7, 4097, 128'256, 262'144));

}  // namespace
}  // namespace halfweight::gpu
