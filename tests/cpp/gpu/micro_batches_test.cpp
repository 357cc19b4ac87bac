// Dividing a step in two. None of this needs a GPU.
#include "backend/gpu/exec/micro_batches.h"

#include <gmock/gmock.h>

#include <map>
#include <random>

namespace halfweight::test {
namespace {

/// Every token's id is unique, and about every other token is sampled.
Step random_step(std::mt19937& random) {
  const auto up_to = [&](int most) { return std::uniform_int_distribution(0, most)(random); };
  Step step;
  const int decoding = up_to(20);
  const int requests = decoding + up_to(4);
  for (int slot = 0; slot < requests; ++slot) {
    const Segment& segment = step.segments.emplace_back(slot, up_to(1000), slot < decoding ? 1 : 2 + up_to(12));
    for (int i = 0; i < segment.count; ++i) {
      const auto row = static_cast<int>(step.tokens.size());
      step.tokens.push_back(row);
      if (up_to(1) == 0) step.samples.push_back({.row = row, .slot = slot, .position = segment.position + i + 1});
    }
  }
  return step;
}

/// For each slot, its positions and tokens in the order in which the steps compute them.
std::map<int, std::vector<std::pair<int, Token>>> tokens_by_slot(std::span<const Step> steps) {
  std::map<int, std::vector<std::pair<int, Token>>> tokens;
  for (const Step& step : steps) {
    auto token = step.tokens.begin();
    for (const Segment& segment : step.segments) {
      for (int i = 0; i < segment.count; ++i) tokens[segment.slot].emplace_back(segment.position + i, *token++);
    }
  }
  return tokens;
}

TEST(MicroBatches, AreTheStepsWorkInEqualParts) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const Step step = random_step(random);
    const gpu::MicroBatches batches = gpu::split_step(step);
    const auto& [first, second] = batches.steps;
    ASSERT_EQ(tokens_by_slot(batches.steps), tokens_by_slot({&step, 1}));
    EXPECT_LE(std::abs(std::ssize(first.tokens) - std::ssize(second.tokens)), 3);
    EXPECT_EQ(batches.share_prompt, first.segments.size() + second.segments.size() > step.segments.size());

    const auto decoding = [](const Step& each) { return std::ranges::count(each.segments, 1, &Segment::count); };
    EXPECT_EQ(decoding(first) + decoding(second), decoding(step));
    std::array<int, 2> contexts{};
    for (const int batch : {0, 1}) {
      const Step& part = batches.steps[batch];
      for (const Segment& segment : std::span(part.segments).first(decoding(part))) {
        EXPECT_EQ(segment.count, 1);
        contexts[batch] += segment.position;
      }
      EXPECT_TRUE(std::ranges::is_sorted(part.samples, {}, &SampleRequest::row));
    }
    EXPECT_LE(std::abs(contexts[0] - contexts[1]), 1000);

    ASSERT_EQ(first.samples.size() + second.samples.size(), step.samples.size());
    for (std::size_t i = 0; i < step.samples.size(); ++i) {
      const Step& part = batches.steps[batches.places[i].batch];
      const SampleRequest& sample = part.samples.at(batches.places[i].index);
      EXPECT_EQ(part.tokens.at(sample.row), step.tokens[step.samples[i].row]);
      EXPECT_EQ(sample.position, step.samples[i].position);
    }
  }
}

}  // namespace
}  // namespace halfweight::test
