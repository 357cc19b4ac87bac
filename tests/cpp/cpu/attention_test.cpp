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
};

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
    const std::vector<float> values = draw(test.context * size);
    for (std::int64_t row = 0; row < rows; ++row) queries[row * size] = std::abs(test.boost);
    keys[test.outlier * size] = test.boost;

    const cpu::PageShape shape{size};
    std::vector<int> pages(ceil_div<std::int64_t>(test.context, kPageTokens));
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, random);
    std::vector<Half> cache(pages.size() * shape.size(), 0x7FFF);
    for (std::int64_t t = 0; t < test.context; ++t) {
      Half* page = &cache[pages[t / kPageTokens] * shape.size()];
      for (std::int64_t c = 0; c < size; ++c) {
        page[cpu::PageShape::key_at(t % kPageTokens, c)] = to_half(keys[(t * size) + c], test.dtype);
        page[shape.value_at(t % kPageTokens, c)] = to_half(values[(t * size) + c], test.dtype);
      }
    }

    std::vector<float> out(queries.size());
    for (std::int64_t row = 0; row < rows; row += cpu::kTaskQueries) {
      kernels().attend({.dtype = test.dtype,
                        .head_dim = size,
                        .group = test.group,
                        .scale_dim = static_cast<float>(size),
                        .window = test.window,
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
      double total = 0;
      for (std::int64_t t = test.window > 0 ? std::max<std::int64_t>(0, end - test.window) : 0; t < end; ++t) {
        double score = 0;
        for (std::int64_t c = 0; c < size; ++c)
          score += static_cast<double>(queries[(row * size) + c]) * keys[(t * size) + c];
        const double weight = std::exp(score / std::sqrt(size));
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

INSTANTIATE_TEST_SUITE_P(Cpu, Attention, all_instruction_sets(), instruction_set_label);

}  // namespace
}  // namespace halfweight::test
