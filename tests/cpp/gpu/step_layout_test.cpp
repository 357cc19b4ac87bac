// How a step's contexts are split among blocks. It needs no GPU.
#include "backend/gpu/exec/step_layout.h"

#include <gmock/gmock.h>

#include <random>

namespace halfweight::test {
namespace {

constexpr int kMaxBatch = 40;
constexpr int kMaxContext = 40000;

struct Splits {
  gpu::StepShape shape;
  gpu::StepShape largest;
  /// For each request.
  std::vector<int> counts;
};

Splits split(const std::vector<int>& contexts, gpu::StepLayout::SplitTargets targets) {
  static const std::vector<int> pages(kMaxContext / kPageTokens);
  const gpu::StepLayout layout({.max_slots = kMaxBatch, .max_tokens = kMaxBatch, .max_positions = kMaxContext},
                               targets);
  Step step;
  for (const int context : contexts) step.segments.push_back({.position = context - 1, .count = 1, .pages = pages});
  Splits splits{
      .shape = layout.shape_of(step), .largest = layout.largest(), .counts = std::vector<int>(contexts.size())};
  std::vector<std::byte> block(layout.max_bytes());
  layout.write(step, splits.shape, block.data());
  const gpu::DecodeItem* items = gpu::StepLayout::locate(splits.shape, block.data()).decode_items;
  for (const gpu::DecodeItem& item : std::span(items, splits.shape.decode_items)) {
    if (item.splits > 0) {
      EXPECT_EQ(item.split, splits.counts.at(item.row)++);
    }
  }
  return splits;
}

TEST(StepTables, SpreadsOneLongContextAmongShortOnes) {
  EXPECT_THAT(split({20, 30000, 100}, {.items = 16}).counts, testing::ElementsAre(1, 31, 1));
}

TEST(StepTables, GivesEachBlockOfThePersistentKernelOneSplitAtMost) {
  const Splits splits = split({2048, 2048, 2048}, {.items = 64, .persistent_items = 16});
  EXPECT_TRUE(splits.shape.persistent);
  EXPECT_THAT(splits.counts, testing::Each(5));
  EXPECT_FALSE(split({2048}, {.items = 16}).shape.persistent);
}

TEST(StepTables, IsPersistentOnlyIfItsSamplesAreItsRows) {
  const auto is_persistent = [](const std::vector<int>& queried_rows) {
    Step step{.segments = std::vector(3, Segment{.count = 1})};
    for (const int row : queried_rows) step.samples.push_back({.row = row});
    return gpu::StepLayout({.max_slots = 3}, {.items = 16, .persistent_items = 16}).shape_of(step).persistent;
  };
  EXPECT_TRUE(is_persistent({0, 1, 2}));
  EXPECT_TRUE(is_persistent({}));
  EXPECT_FALSE(is_persistent({0, 2}));
  EXPECT_FALSE(is_persistent({0, 0, 2}));
}

TEST(StepTables, GivesEveryTokenItsSplitsWithinTheShape) {
  std::mt19937 random(1);
  const auto draw = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  for (int round = 0; round < 500; ++round) {
    std::vector<int> contexts(draw(draw(kMaxBatch)));
    for (int& context : contexts) context = draw(draw(draw(kMaxContext)));
    const Splits splits = split(contexts, {.items = draw(132), .persistent_items = draw(133) - 1});
    ASSERT_LE(splits.shape.decode_items, splits.largest.decode_items);
    for (std::size_t i = 0; i < contexts.size(); ++i) {
      ASSERT_GE(splits.counts[i], 1);
      ASSERT_LE(splits.counts[i], ceil_div(contexts[i], kPageTokens));
    }
  }
}

}  // namespace
}  // namespace halfweight::test
