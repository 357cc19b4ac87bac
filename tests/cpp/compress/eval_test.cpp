#include "halfweight/eval.h"

#include <limits>
#include <numeric>

#include "halfweight/prune.h"
#include "support/errors.h"
#include "support/temp_folder.h"
#include "support/tiny_model.h"

namespace halfweight {
namespace {

class EvalTest : public testing::Test {
 protected:
  EvalTest() : tokens(70) {
    test::write_tiny_checkpoint(model, {.sparsity = 0});
    std::iota(tokens.begin(), tokens.end(), 3);
  }

  [[nodiscard]] std::vector<Token> part(int first, int end) const {
    return {tokens.begin() + first, tokens.begin() + end};
  }

  test::TempFolder root;
  std::filesystem::path model = root.path() / "model";
  std::vector<Token> tokens;
};

TEST_F(EvalTest, EveryFormOfATextHasOnePerplexity) {
  const EvalReport whole = evaluate(model, tokens, {.window = 30});
  EXPECT_EQ(whole.tokens, 2 * 29);
  const double tolerance = whole.perplexity * 1e-2;  // A GPU rounds differently in steps of other sizes.

  const EvalText pieces = text_of({{.tokens = part(0, 7)}, {}, {.tokens = part(7, 70)}});
  EXPECT_EQ(evaluate(model, pieces, {.window = 30}).perplexity, whole.perplexity);
  EXPECT_NEAR(compare(model, model, pieces, {.window = 30}).perplexity, whole.perplexity, tolerance);
  Engine engine(model, {.max_model_len = 32});
  EXPECT_NEAR(evaluate(engine, std::vector{part(0, 30), part(30, 60)}).perplexity, whole.perplexity, tolerance);
}

TEST_F(EvalTest, EachFp8OptionShowsItsCostEvenInShortWindows) {
  const EvalText text = text_of({{.tokens = tokens}});
  const auto compared = [&](EngineOptions options) {
    options.device = Device::kCpu;
    const Comparison comparison = compare(model, model, text, {.window = 30}, options);
    EXPECT_NEAR(evaluate(model, text, {.window = 30}, options).perplexity, comparison.perplexity, 1e-3);
    return comparison.kl;
  };
  EXPECT_LT(compared({}), 1e-9);
  for (const EngineOptions& options :
       {EngineOptions{.activations = Activations::kFp8}, {.kv_cache_dtype = KvCacheDType::kFp8}}) {
    EXPECT_THAT(compared(options), testing::AllOf(testing::Gt(1e-5), testing::Lt(0.05)));
  }
}

TEST_F(EvalTest, AnIdPastTheVocabularyIsRefused) {
  const EvalText text = text_of({{.tokens = {1, 2, 1'000'000}, .first_scored = 1}});
  EXPECT_THAT(test::error_of([&] { compare(model, model, text); }), testing::HasSubstr("token id 1000000"));
}

TEST_F(EvalTest, PruningIsMeasuredOnTheWindowsThatAreGiven) {
  const PruneOptions options{.method = PruneMethod::kMagnitude, .held_out = {part(0, 40), part(40, 50)}};
  prune(model, root.path() / "output", options);
  const PruneQuality quality = measure_pruning(model, root.path() / "output", options);
  EXPECT_EQ(quality.held_out_tokens, 39 + 9);
  const Comparison comparison = quality.comparison.value_or(Comparison{});
  EXPECT_GT(comparison.kl, 0);
  EXPECT_EQ(quality.perplexity_before, comparison.source_perplexity);
  EXPECT_EQ(quality.perplexity_after, comparison.perplexity);
}

TEST(Verdict, FollowsTheDocumentedBounds) {
  EXPECT_EQ(verdict_of(0.02), Verdict::kIntact);
  EXPECT_EQ(verdict_of(0.07), Verdict::kClose);
  EXPECT_EQ(verdict_of(0.25), Verdict::kDegraded);
  EXPECT_EQ(verdict_of(0.55), Verdict::kHurt);
  EXPECT_EQ(verdict_of(0.83), Verdict::kBadlyHurt);
  EXPECT_EQ(verdict_of(std::numeric_limits<double>::quiet_NaN()), Verdict::kBadlyHurt);
}

}  // namespace
}  // namespace halfweight
