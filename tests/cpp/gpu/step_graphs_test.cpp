// Which steps become graphs, and that graphs change no result.
#include "backend/gpu/exec/step_graphs.h"

#include <numeric>

#include "backend/gpu/exec/executor.h"
#include "backend/gpu/exec/table_buffer.h"
#include "gpu/fixture.h"
#include "support/tiny_model.h"

namespace halfweight::test {
namespace {

using gpu::StepGraphs;
using Way = StepGraphs::Way;

constexpr double kAmpleSeconds = 1e6;

/// Its steps write their number of rows into a byte.
class GpuStepGraphs : public GpuTest {
 protected:
  Way launch(int rows, double spare_seconds) {
    const Way way = graphs_.launch({.rows = rows}, spare_seconds, stream(), enqueue(rows));
    EXPECT_EQ(written(), rows);
    return way;
  }

  /// Returns whether the step had to be captured.
  bool replay(int rows) {
    const int before = enqueued_;
    graphs_.replay({.rows = rows}, stream(), enqueue(rows));
    EXPECT_EQ(written(), rows);
    return enqueued_ > before;
  }

 private:
  StepGraphs::Enqueue enqueue(int rows) {
    if (byte_.size() == 0) byte_ = gpu::DeviceBuffer<std::uint8_t>(1);
    return [this, rows] {
      ++enqueued_;
      gpu::check(cudaMemsetAsync(byte_.data(), rows, 1, stream()), "testing");
    };
  }
  [[nodiscard]] int written() const { return gpu::download(byte_.data(), 1, stream()).front(); }

  gpu::DeviceBuffer<std::uint8_t> byte_;
  StepGraphs graphs_;
  int enqueued_ = 0;
};

TEST_F(GpuStepGraphs, CapturesANewShapeOnlyWhileTheGpuIsBusy) {
  EXPECT_EQ(launch(1, 0), Way::kSeparate);
  EXPECT_EQ(launch(2, kAmpleSeconds), Way::kFreshGraph);
  EXPECT_EQ(launch(3, kAmpleSeconds), Way::kFreshGraph);
  EXPECT_EQ(launch(4, 1e-9), Way::kSeparate);
}

TEST_F(GpuStepGraphs, KeepsAGraphForAShapeThatRecurs) {
  for (int i = 0; i < StepGraphs::kStepsBeforeKeeping; ++i) {
    EXPECT_EQ(launch(1, 0), Way::kSeparate);
    EXPECT_EQ(launch(2 + i, 0), Way::kSeparate);
  }
  EXPECT_EQ(launch(1, 0), Way::kKeptGraph);
}

TEST_F(GpuStepGraphs, DropsOnlyTheGraphThatWasUsedLongestAgo) {
  constexpr int kMost = StepGraphs::kMostKept;
  for (int rows = 1; rows <= kMost; ++rows) EXPECT_TRUE(replay(rows));
  EXPECT_FALSE(replay(1));
  EXPECT_TRUE(replay(kMost + 1));
  for (int rows = 1; rows <= kMost + 1; ++rows) EXPECT_FALSE(rows != 2 && replay(rows)) << rows;
  EXPECT_TRUE(replay(2));
}

// Steps of similar sizes update one graph with other grids and arguments. The others need other kernels and clusters.
TEST_F(GpuStepGraphs, GivesTheLogitsOfSeparateLaunches) {
  const TinySpec spec{.hidden_size = 256, .ffn_size = 512, .max_positions = 4096};
  const Plan plan = with_storage(tiny_plan(spec), {});
  const BackendOptions options{.max_slots = 4, .max_tokens = 4096, .max_samples = 4, .max_positions = 4096};
  constexpr int kPagesEach = 4096 / kPageTokens;
  std::vector<int> pages(std::size_t{2} * kPagesEach);
  std::iota(pages.begin(), pages.end(), 0);
  gpu::DeviceModel model(plan, *tiny_tensors(spec), options, {}, stream());
  model.allocate_cache(static_cast<int>(pages.size()));
  const gpu::StepLayout layout(stream().device(), options, gpu::attention_layers(plan, options), {.items = 16});
  const gpu::Executor executor(model, layout.largest(), {}, stream());
  const gpu::TableBuffer tables(layout);
  StepGraphs graphs;

  for (int position = 0; const int count : {40,  3, 200, 100, 700,  9,  3500, 300, 4000, 20,  60,
                                            130, 5, 250, 90,  1100, 33, 600,  37,  690,  3900}) {
    Step step{.segments = {{0, position++, 1, std::span(pages).first(kPagesEach)},
                           {1, 0, count, std::span(pages).last(kPagesEach)}},
              .samples = {{.row = 0}, {.row = count, .slot = 1}}};
    for (int i = 0; i <= count; ++i) step.tokens.push_back((count + (7 * i)) % spec.vocab_size);
    const gpu::Pass pass = tables.upload(layout, step, stream());
    const auto logits = [&] {
      return gpu::download(executor.logits(), std::size_t{2} * gpu::pitch_of(spec.vocab_size), stream());
    };
    ASSERT_EQ(graphs.launch(pass.shape, kAmpleSeconds, stream(), [&] { executor.enqueue(pass); }), Way::kFreshGraph);
    const std::vector<float> from_graph = logits();
    executor.enqueue(pass);
    EXPECT_EQ(from_graph, logits()) << count;
  }
}

}  // namespace
}  // namespace halfweight::test
