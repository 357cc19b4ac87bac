// The attention kernel against float64, on pages that hold NaN wherever no token is.
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "base/text.h"
#include "cpu/instruction_sets.h"

namespace halfweight::test {
namespace {

struct Case {
  DType dtype = DType::kBFloat16;
  std::int64_t head_dim = 64;
  std::int64_t group = 4;
  /// The last `tokens` of the context are the queries.
  std::int64_t context = 150;
  std::int64_t tokens = 1;
  std::int64_t window = 0;
  /// Channel 0 of every query, and of the key at `outlier`.
  float boost = 0;
  std::int64_t outlier = 0;
  CacheType cache = CacheType::kHalf;
  float score_cap = 0;
  /// A score for each of the group's heads, or none.
  std::vector<float> sinks;
};

/// Stores a key or a value in a page, and replaces it with what the cache gives back.
void store(const Case& test, std::span<float> vector, std::uint8_t* page, std::int64_t scale_at, auto channel_at) {
  if (test.cache == CacheType::kHalf) {
    for (std::int64_t c = 0; c < test.head_dim; ++c)
      reinterpret_cast<Half*>(page)[channel_at(c)] = to_half(vector[c], test.dtype);
    return;
  }
  const format::CacheScale scale = format::cache_scale(vector);
  page[scale_at] = scale.code;
  for (std::int64_t c = 0; c < test.head_dim; ++c) page[channel_at(c)] = scale.encode(vector[c]);
  format::round_for_cache(vector);
}

class Attention : public InstructionSetTest {
 protected:
  static void check(const Case& test) {
    const std::int64_t size = test.head_dim;
    const std::int64_t rows = test.tokens * test.group;
    SCOPED_TRACE(text("head size ", size, ", group ", test.group, ", ", test.tokens, " of ", test.context, " tokens"));
    std::mt19937 random(1);
    const auto draw = [&](std::int64_t count) {
      std::normal_distribution<float> normal;
      std::vector<float> drawn(count);
      std::ranges::generate(drawn, [&] { return to_float(to_half(normal(random), test.dtype), test.dtype); });
      return drawn;
    };
    std::vector<float> queries = draw(rows * size);
    std::vector<float> keys = draw(test.context * size);
    std::vector<float> values = draw(test.context * size);
    for (std::int64_t row = 0; row < rows; ++row) queries[row * size] = std::abs(test.boost);
    keys[test.outlier * size] = test.boost;

    const cpu::PageShape shape{size, test.cache};
    std::vector<int> pages(ceil_div<std::int64_t>(test.context, kPageTokens));
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, random);
    std::vector<std::uint8_t> cache(pages.size() * shape.bytes(), 0xFF);
    for (std::int64_t t = 0; t < test.context; ++t) {
      std::uint8_t* page = &cache[pages[t / kPageTokens] * shape.bytes()];
      const std::int64_t lane = t % kPageTokens;
      store(test, std::span(keys).subspan(t * size, size), page, shape.key_scales() + lane,
            [&](std::int64_t c) { return cpu::PageShape::key_at(lane, c); });
      store(test, std::span(values).subspan(t * size, size), page, shape.value_scales() + lane,
            [&](std::int64_t c) { return shape.value_at(lane, c); });
    }

    std::vector<float> out(queries.size());
    for (std::int64_t row = 0; row < rows; row += cpu::kTaskQueries) {
      kernels().attend({.dtype = test.dtype,
                        .shape = shape,
                        .group = test.group,
                        .scale_dim = static_cast<float>(size),
                        .window = test.window,
                        .score_cap = test.score_cap,
                        .sinks = test.sinks.empty() ? nullptr : test.sinks.data(),
                        .position = test.context - test.tokens,
                        .first_row = row,
                        .rows = std::min(cpu::kTaskQueries, rows - row),
                        .cache = cache.data(),
                        .pages = pages.data(),
                        .queries = queries.data(),
                        .query_stride = test.group * size,
                        .out = out.data(),
                        .out_stride = test.group * size});
    }

    for (std::int64_t row = 0; row < rows; ++row) {
      const std::int64_t end = test.context - test.tokens + (row / test.group) + 1;
      std::vector<double> sums(size);
      double total = test.sinks.empty() ? 0 : std::exp(double{test.sinks[row % test.group]});
      for (std::int64_t t = test.window > 0 ? std::max<std::int64_t>(0, end - test.window) : 0; t < end; ++t) {
        double score = 0;
        for (std::int64_t c = 0; c < size; ++c)
          score += static_cast<double>(queries[(row * size) + c]) * keys[(t * size) + c];
        score /= std::sqrt(size);
        const double weight =
            std::exp(test.score_cap == 0 ? score : test.score_cap * std::tanh(score / test.score_cap));
        total += weight;
        for (std::int64_t c = 0; c < size; ++c) sums[c] += weight * values[(t * size) + c];
      }
      for (std::int64_t c = 0; c < size; ++c)
        ASSERT_NEAR(out[(row * size) + c], sums[c] / total, 2e-5) << "row " << row;
    }
  }
};

TEST_P(Attention, HeadSizesInBothTypes) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (const int head_dim : {2, 16, 64, 80, 100, 128, 130, 256}) {
      check({.dtype = dtype, .head_dim = head_dim, .group = 1});
      check({.dtype = dtype, .head_dim = head_dim, .group = 3, .tokens = 30});
    }
  }
}

TEST_P(Attention, Groups) {
  for (const int group : {1, 2, 3, 4, 5, 7, 16, 20, 64}) {
    check({.group = group});
    check({.group = group, .context = 9, .tokens = 9});
  }
}

TEST_P(Attention, ContextsAroundPagesAndBlocks) {
  for (const int context : {1, 15, 16, 17, 32, 33, 127, 128, 129, 257, 2000}) check({.context = context});
}

TEST_P(Attention, Windows) {
  for (const int window : {1, 2, 16, 100, 128, 129, 1000}) {
    check({.head_dim = 16, .group = 1, .context = 400, .tokens = 300, .window = window});
  }
}

TEST_P(Attention, OneScoreFarAboveOrBelowTheRest) {
  for (const float boost : {40.0F, -40.0F}) {
    for (const int outlier : {0, 127, 128, 299})
      check({.context = 300, .tokens = 3, .boost = boost, .outlier = outlier});
  }
}

TEST_P(Attention, AnFp8Cache) {
  for (const int head_dim : {2, 64, 100, 256}) {
    check({.head_dim = head_dim, .group = 1, .boost = 9, .outlier = 7, .cache = CacheType::kFp8});
    check({.head_dim = head_dim, .group = 3, .tokens = 30, .window = 20, .cache = CacheType::kFp8});
  }
}

TEST_P(Attention, CapsAndSinks) {
  for (const CacheType cache : {CacheType::kHalf, CacheType::kFp8}) {
    for (const float cap : {1.5F, 50.0F}) check({.tokens = 30, .boost = 40, .cache = cache, .score_cap = cap});
    check({.group = 5, .tokens = 30, .window = 9, .cache = cache, .sinks = {0, 3, -200, 200, 1}});
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, Attention, all_instruction_sets(), instruction_set_label);

}  // namespace
}  // namespace halfweight::test
