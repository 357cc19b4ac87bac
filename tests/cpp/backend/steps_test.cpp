// Every kind of step gives the reference's log-probabilities. Float16 makes the tolerance tightest.
#include <numeric>

#include "backend/harness.h"
#include "support/tiny_model.h"

namespace halfweight::test {
namespace {

using Ask = Harness::Ask;
using Feed = Harness::Feed;

class Steps : public DeviceTest {
 protected:
  static Harness start(const TinySpec& spec = {.dtype = DType::kFloat16}, Limits limits = {}) {
    return {GetParam(), tiny_plan(spec), *tiny_tensors(spec), limits};
  }

  /// Random steps that mix decode with chunks of prompts, while requests come and go.
  static void run_traffic(Harness& harness) {
    std::mt19937 random(7);
    const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
    std::vector<int> running;
    for (int step = 0; step < 40; ++step) {
      if (running.size() < 6) running.push_back(harness.add_random(up_to(90)));
      std::vector<Feed> feeds;
      for (const int index : running) {
        const int left = harness.request(index).prompt_size - harness.request(index).fed;
        const int count = left > 0 ? std::min(left, up_to(40)) : 1;
        const Ask ask = up_to(2) == 1 ? Ask::kAll : count < left ? Ask::kNothing : Ask::kLast;
        if (feeds.empty() || up_to(5) > 1) feeds.push_back({index, count, ask});
      }
      harness.step(feeds);
      if (up_to(4) == 1) {
        harness.release(running.front());
        running.erase(running.begin());
      }
    }
    harness.drain();
  }
};

TEST_P(Steps, PromptsOfEachLengthAroundAPage) {
  Harness harness = start();
  for (const int length : {1, 2, 3, 8, 9, 15, 16, 17, 31, 32, 33, 64, 65, 127, 128, 129, 256}) {
    const int request = harness.add_random(length);
    harness.step({{request, length, Ask::kAll}});
    harness.decode({request}, 1);
    harness.release(request);
  }
  harness.expect_correct();
}

TEST_P(Steps, ChunksOfAPromptWithAndWithoutQueries) {
  Harness harness = start();
  const int request = harness.add_random(300);
  harness.step({{request, 7, Ask::kNothing}});
  harness.step({{request, 1, Ask::kNothing}});
  harness.step({{request, 24, Ask::kAll}});
  harness.step({{request, 1, Ask::kAll}});
  harness.step({{request, 130, Ask::kNothing}});
  harness.step({{request, 135, Ask::kAll}});
  harness.step({{request, 2, Ask::kLast}});
  harness.expect_correct();
}

TEST_P(Steps, DecodeUpToTheLastPosition) {
  Harness harness = start({.dtype = DType::kFloat16}, {.slots = 1, .tokens = 3, .positions = 144, .pages = 9});
  const int request = harness.add_random(3);
  harness.step({{request, 3}});
  harness.decode({request}, 141);
  harness.expect_correct();
}

TEST_P(Steps, MixedRaggedBatches) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    Harness harness = start({.family = "qwen3", .dtype = dtype});
    run_traffic(harness);
    harness.expect_correct();
  }
}

TEST_P(Steps, RepeatsAreIdentical) {
  Harness first = start({});
  Harness second = start({});
  run_traffic(first);
  run_traffic(second);
  for (int i = 0; i < 6; ++i) {
    EXPECT_EQ(first.request(i).tokens, second.request(i).tokens);
    EXPECT_TRUE(first.request(i).answers == second.request(i).answers) << "request " << i;
  }
}

TEST_P(Steps, DecodeAtEachBatchSize) {
  constexpr int kRequests = 301;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    Harness harness = start({.dtype = dtype, .layers = 1}, {.slots = kRequests, .tokens = 1024, .pages = 700});
    std::vector<Feed> prompts(kRequests);
    for (int i = 0; i < kRequests; ++i) prompts[i] = {harness.add_random(1 + (i % 4)), 1 + (i % 4)};
    harness.step(prompts);
    for (const int batch : {1, 2, 3, 4, 5, 8, 9, 13, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, kRequests, 7, 1}) {
      std::vector<int> requests(batch);
      std::iota(requests.begin(), requests.end(), 0);
      harness.decode(requests, 1);
    }
    harness.expect_correct();
  }
}

TEST_P(Steps, OneLargeStep) {
  Harness harness = start({.hidden_size = 72, .heads = 2, .kv_heads = 1}, {.tokens = 1500, .positions = 1024});
  std::vector<Feed> feeds;
  for (const int length : {701, 1, 513, 283, 2}) feeds.push_back({harness.add_random(length), length, Ask::kAll});
  harness.step(feeds);
  harness.expect_correct();
}

TEST_P(Steps, OneLongContextAmongShortOnes) {
  // A window that starts mid-page, and none.
  for (const int window : {0, 1001}) {
    SCOPED_TRACE(text("window ", window));
    Harness harness = start({.family = "mistral",
                             .dtype = DType::kFloat16,
                             .hidden_size = 32,
                             .layers = 1,
                             .heads = 2,
                             .kv_heads = 1,
                             .head_dim = 16,
                             .ffn_size = 32,
                             .vocab_size = 64,
                             .max_positions = 4096,
                             .window = window},
                            {.tokens = 1100, .positions = 4096, .pages = 200});
    const std::vector requests = {harness.add_random(3001), harness.add_random(2), harness.add_random(40)};
    harness.step({{requests[0], 1000, Ask::kNothing}, {requests[1], 2}});
    harness.step({{requests[0], 1000}, {requests[1]}, {requests[2], 40}});
    harness.step({{requests[0], 1001, Ask::kAll}, {requests[1]}, {requests[2]}});
    harness.decode(requests, 9);
    harness.decode({requests[0]}, 2);
    harness.expect_correct();
  }
}

TEST_P(Steps, DraftsOfEachLengthAcrossPages) {
  // Head norms; a window inside the draft; two teams for one KV head; the widest head.
  for (TinySpec spec :
       {TinySpec{.family = "qwen3", .dtype = DType::kFloat16, .head_dim = 128},
        TinySpec{.family = "mistral", .dtype = DType::kFloat16, .window = 3},
        TinySpec{.heads = 12, .kv_heads = 1, .head_dim = 16}, TinySpec{.heads = 2, .kv_heads = 2, .head_dim = 256}}) {
    SCOPED_TRACE(text(spec.family, " with heads of ", spec.head_dim));
    spec.ffn_size = spec.vocab_size = 64;
    Harness harness = start(spec, {.slots = 3, .verified = 17});
    const std::vector requests = {harness.add_random(130 + 35 + 35), harness.add_random(35), harness.add_random(1)};
    harness.step({{requests[0], 130}});
    for (int count = 2; count <= 8; ++count) {
      harness.step({{requests[0], count, Ask::kAll}}, true);
      harness.step({{requests[0], 10 - count, Ask::kAll}, {requests[1], count, Ask::kAll}, {requests[2]}}, true);
    }
    harness.decode(requests, 1);
    harness.expect_correct();
  }
}

TEST_P(Steps, OverflowFailsItsRequestAlone) {
  for (const char* overflowing : {"k_proj", "v_proj"}) {
    SCOPED_TRACE(overflowing);
    // Token 0 alone has channel 0, which the norm makes about 10 and one weight multiplies by 60,000.
    const TinySpec spec{.dtype = DType::kFloat16};
    const auto tensors = tiny_tensors(spec);
    std::vector<float>& table = tensors->values("model.embed_tokens.weight");
    for (std::size_t i = 0; i < table.size(); i += spec.hidden_size) table[i] = i == 0 ? 8 : 0;
    tensors->values(text("model.layers.0.self_attn.", overflowing, ".weight"))[0] = 60000;
    Harness harness(GetParam(), tiny_plan(spec), *tensors);

    const int before = harness.add_random(20);
    const int bad = harness.add(std::vector<Token>(48, 0));
    const int after = harness.add_random(6);
    harness.step({{before, 19, Ask::kAll}, {bad, 47}, {after, 5, Ask::kAll}});
    harness.step({{before}, {bad}, {after}});
    harness.drain();
    ASSERT_EQ(harness.request(bad).answers.size(), 2);
    for (const auto& [position, row] : harness.request(bad).answers) EXPECT_TRUE(row.empty()) << position;

    // These take over the pages, and leave most of each as it was.
    harness.release(bad);
    const int single = harness.add_random(3);
    const int chunked = harness.add_random(19);
    harness.step({{single}, {chunked, 17, Ask::kAll}});
    for (int i = 0; i < 2; ++i) harness.step({{single}, {chunked}});
    harness.expect_correct(bad);
  }
}

TEST_P(Steps, ReportsItsFootprint) {
  const TinySpec spec{.hidden_size = 256, .heads = 4, .head_dim = 64, .ffn_size = 512, .vocab_size = 256};
  TinySpec unpruned = spec;
  unpruned.sparsity = 0;
  Harness harness = start(spec);
  const Footprint footprint = harness.backend().footprint();
  EXPECT_GT(footprint.step_weight_bytes, 0);
  EXPECT_LT(footprint.step_weight_bytes, footprint.weight_bytes);
  EXPECT_LT(footprint.weight_bytes, start(unpruned).backend().footprint().weight_bytes * 4 / 5);
  EXPECT_EQ(footprint.page_bytes, 2 * spec.layers * spec.kv_heads * spec.head_dim * kPageTokens * 2);
  EXPECT_GT(harness.backend().free_bytes(), 0);
  EXPECT_FALSE(harness.backend().device_name().empty());
}

TEST_P(Steps, EachMatrixHasItsOwnStorage) {
  const TinySpec spec{.dtype = DType::kFloat16, .sparsity = 0, .hidden_size = 256, .ffn_size = 512};
  Plan plan = tiny_plan(spec);
  const MatrixId quantized = plan.blocks[1].mlp.down;
  plan.matrices[quantized].storage = {Format::kAuto, Values::kInt8};
  std::vector<std::int64_t> mixed = Harness(GetParam(), plan, *tiny_tensors(spec)).backend().footprint().matrix_bytes;
  const std::vector<std::int64_t> exact = start(spec).backend().footprint().matrix_bytes;
  EXPECT_NEAR(static_cast<double>(mixed[quantized]) / exact[quantized], 0.5, 0.02);
  mixed[quantized] = exact[quantized];
  EXPECT_EQ(mixed, exact);
}

INSTANTIATE_TEST_SUITE_P(Backend, Steps, all_devices(), device_label);

}  // namespace
}  // namespace halfweight::test
