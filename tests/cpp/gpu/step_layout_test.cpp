// How a step's contexts are split among blocks. It needs no GPU.
#include "backend/gpu/exec/step_layout.h"

#include <gmock/gmock.h>

#include <map>
#include <numeric>
#include <random>

namespace halfweight::test {
namespace {

constexpr int kMaxBatch = 40;
constexpr int kMaxContext = 40000;

constexpr gpu::HeadShape kLlama{32, 8, 128};
const gpu::DeviceInfo kGpu{.multiprocessors = 132};

struct Splits {
  gpu::StepShape shape;
  gpu::StepShape largest;
  /// For each request.
  std::vector<int> counts;
};

Splits split(const std::vector<int>& contexts, gpu::StepLayout::SplitTargets targets) {
  static const std::vector<int> pages(kMaxContext / kPageTokens);
  const gpu::StepLayout layout(kGpu, {.max_slots = kMaxBatch, .max_tokens = kMaxBatch, .max_positions = kMaxContext},
                               {.heads = kLlama}, targets);
  Step step;
  for (const int context : contexts) step.segments.push_back({.position = context - 1, .count = 1, .pages = pages});
  std::vector<std::byte> block(layout.max_bytes());
  Splits splits{.shape = layout.write(step, block.data()).shape,
                .largest = layout.largest(),
                .counts = std::vector<int>(contexts.size())};
  const gpu::DecodeItem* items = layout.locate(splits.shape, block.data()).decode_items;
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
    const std::vector<int> pages(1);
    Step step{.segments = std::vector(3, Segment{.count = 1, .pages = pages})};
    for (const int row : queried_rows) step.samples.push_back({.row = row});
    const gpu::StepLayout layout(kGpu, {.max_slots = 3, .max_positions = 1}, {.heads = kLlama},
                                 {.items = 16, .persistent_items = 16});
    return layout.write(step, std::vector<std::byte>(layout.max_bytes()).data()).shape.persistent;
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

TEST(StepTables, InterleavesThePageTablesOfGroups) {
  const gpu::StepLayout layout(kGpu, {.max_slots = 2, .max_tokens = 2, .max_positions = 32},
                               {.heads = kLlama, .page_tables = 2}, {.items = 16});
  const std::vector<std::vector<int>> pages = {{1, 2}, {3, 4}, {5}, {6}};
  const Step step{.segments = {{.position = 20, .count = 1, .pages = pages[0], .more_pages = {&pages[1], 1}},
                               {.count = 1, .pages = pages[2], .more_pages = {&pages[3], 1}}}};
  std::vector<std::byte> block(layout.max_bytes());
  const gpu::StepTables tables = layout.locate(layout.write(step, block.data()).shape, block.data());
  EXPECT_THAT(std::vector(tables.pages, tables.pages + 6), testing::ElementsAre(1, 3, 2, 4, 5, 6));
  EXPECT_EQ(tables.rows[1].pages * tables.page_stride, 4);
}

TEST(StepTables, WidensAnFp8CacheOnlyForPromptsThatReadItOftenAndFitTheCopy) {
  static const std::vector<int> pages(1 << 14);
  const auto widens = [](CacheType cache, int position, int count) {
    const gpu::StepLayout layout(kGpu, {.max_slots = 2, .max_tokens = 2048, .max_positions = 1 << 18},
                                 {.heads = kLlama, .cache = cache}, {.items = 16});
    const Step step{.segments = {{.position = 100000, .count = 1, .pages = pages},
                                 {.position = position, .count = count, .pages = pages}}};
    std::vector<std::byte> block(layout.max_bytes());
    const gpu::StepShape shape = layout.write(step, block.data()).shape;
    EXPECT_EQ(layout.locate(shape, block.data()).rows[1].pages, 0);
    return shape.widened_pages >= gpu::pages_of(step.segments[1]);
  };
  EXPECT_TRUE(widens(CacheType::kFp8, 0, 1024));
  EXPECT_TRUE(widens(CacheType::kFp8, 60000, 512));
  EXPECT_FALSE(widens(CacheType::kFp8, 60000, 8));
  EXPECT_TRUE(widens(CacheType::kFp8, 129000, 2000));
  EXPECT_FALSE(widens(CacheType::kFp8, 200000, 2000));
  EXPECT_FALSE(widens(CacheType::kHalf, 0, 1024));
}

/// The prefill list of a step, as the kernel finds it in the tables.
class Listed {
 public:
  /// Each request is its cached tokens and its new ones.
  explicit Listed(const std::vector<std::pair<int, int>>& requests, const gpu::HeadShape& heads = kLlama,
                  int blocks = 132) {
    static const std::vector<int> pages(1 << 14);
    BackendOptions options{.max_slots = static_cast<int>(requests.size())};
    Step step;
    for (const auto& [position, count] : requests) {
      step.segments.push_back({.position = position, .count = count, .pages = pages});
      options.max_tokens += count;
      options.max_positions = std::max(options.max_positions, position + count);
    }
    const gpu::StepLayout layout({.multiprocessors = blocks}, options, {.heads = heads}, {.items = 16});
    std::vector<std::byte> block(2 * layout.max_bytes());
    const auto [shape, bytes] = layout.write(step, block.data());
    EXPECT_LE(bytes, layout.max_bytes());
    const gpu::PrefillTables list(layout.locate(shape, block.data()), shape);
    for (int i = 0; i < blocks; ++i) items.emplace_back(list.items + list.starts[i], list.items + list.starts[i + 1]);
    merges.assign(list.merges, list.merges + list.counts->merges);
  }

  /// The tiles of 128 keys that the busiest block takes, and all blocks together.
  [[nodiscard]] std::pair<int, int> tiles() const {
    int most = 0;
    int all = 0;
    for (const auto& block : items) {
      int own = 0;
      for (const gpu::PrefillItem& item : block) own += item.keys(0, 128).count;
      most = std::max(most, own), all += own;
    }
    return {most, all};
  }

  std::vector<std::vector<gpu::PrefillItem>> items;
  std::vector<gpu::MergeItem> merges;
};

TEST(PrefillList, NumbersQueriesByTokenAndThenByHead) {
  for (const int group : {1, 3, 7, 127, 129, 1000, 1023, gpu::kMaxGroup}) {
    std::vector<int> seen(std::size_t{2} * group * 130);
    const Listed list({{0, 130}}, {2 * group, 2, 64});
    for (const auto& block : list.items) {
      for (const gpu::PrefillItem& item : block) {
        const gpu::QueryTile& tile = item.queries;
        for (int query = 0; query < tile.count; ++query) {
          ASSERT_EQ(tile.head_of(query) / group, tile.kv_head);
          ASSERT_EQ(tile.position_of(query), tile.row + tile.token_of(query));
          ++seen.at((tile.position_of(query) * 2 * group) + tile.head_of(query));
        }
      }
    }
    EXPECT_THAT(seen, testing::Each(1)) << group;
  }
}

TEST(PrefillList, KeepsAllBlocksAboutEquallyBusy) {
  using Requests = std::vector<std::pair<int, int>>;
  for (const Requests& requests :
       {Requests{{0, 1024}}, Requests{{0, 7936}}, Requests{{32768, 128}}, Requests{{129000, 2048}},
        Requests{{8192, 560}}, Requests{{0, 300}, {100000, 40}, {0, 77}}, Requests(64, {0, 100})}) {
    const auto [most, all] = Listed(requests).tiles();
    EXPECT_LE(most, (1.04 * all / 132) + 3) << requests[0].first << " + " << requests[0].second;
  }
}

TEST(PrefillList, ReadsADraftsContextOnceOnMostBlocks) {
  const auto [most, all] = Listed({{8184, 8}}).tiles();
  EXPECT_EQ(all, kLlama.kv_heads * 8192 / 128);
  EXPECT_LE(most, 5);
}

/// Checks that the splits of one tile of queries take each key that those see exactly once.
void expect_whole(const std::vector<gpu::PrefillItem>& splits, int window, int tile_keys) {
  const gpu::QueryTile& queries = splits.front().queries;
  const int end = queries.position_of(queries.count - 1) + 1;
  const int oldest = window > 0 ? std::max(0, queries.position_of(0) + 1 - window) : 0;
  int next = oldest / kPageTokens * kPageTokens;
  for (const gpu::PrefillItem& split : splits) {
    const gpu::KeyTiles tiles = split.keys(window, tile_keys);
    ASSERT_GE(tiles.count, 1);
    if (tiles.first_key >= end) continue;
    ASSERT_EQ(tiles.first_key, next);
    next += tiles.count * tile_keys;
  }
  ASSERT_GE(next, end);
}

TEST(PrefillList, GivesEachQueryEachKeyOnceInLayersOfAnyWindow) {
  std::mt19937 random(1);
  const auto draw = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  for (int round = 0; round < 300; ++round) {
    const int kv_heads = draw(4);
    const int group = draw(draw(40));
    const int blocks = draw(140);
    std::vector<std::pair<int, int>> requests(draw(draw(12)));
    int queries = 0;
    for (auto& [position, count] : requests) {
      position = draw(draw(draw(100000))) - 1;
      count = 1 + draw(draw(draw(600)));
      queries += count * group * kv_heads;
    }
    const Listed list(requests, {kv_heads * group, kv_heads, 128}, blocks);
    ASSERT_LE(std::ssize(list.merges), blocks);

    std::map<int, gpu::PrefillItem> partials;
    std::vector<std::vector<gpu::PrefillItem>> tiles;
    for (const auto& block : list.items) {
      for (const gpu::PrefillItem& item : block) {
        if (item.partial == gpu::kNoPartial) tiles.push_back({item});
        ASSERT_TRUE(item.partial == gpu::kNoPartial || partials.emplace(item.partial, item).second);
        ASSERT_LT(item.partial, gpu::kPartialsPerBlock * blocks);
      }
    }
    for (const gpu::MergeItem& merge : list.merges) {
      auto& splits = tiles.emplace_back();
      for (int i = 0; i < merge.partials; ++i) splits.push_back(partials.at(merge.first_partial + i));
    }
    for (const auto& splits : tiles) {
      queries -= splits.front().queries.count;
      for (const int window : {0, 100, 4096}) expect_whole(splits, window, 16 << (round % 4));
    }
    ASSERT_EQ(queries, 0);
  }
}

}  // namespace
}  // namespace halfweight::test
