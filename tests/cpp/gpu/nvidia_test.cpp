// NVIDIA's GPUs and drivers that lack something.
#include <gmock/gmock.h>

#include <cstdlib>
#include <thread>

#include "backend/gpu/runtime/graph.h"
#include "backend/gpu/runtime/nvidia/driver.h"
#include "backend/gpu/runtime/nvidia/driver_api.h"
#include "backend/timing.h"
#include "gpu/player.h"

namespace halfweight::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

TEST(NvidiaDriver, IsNamedAsTheObstacleWithARemedy) {
  EXPECT_THAT(gpu::obstacle_in({.status = cudaErrorInsufficientDriver}), HasSubstr("no NVIDIA driver"));
  EXPECT_THAT(
      gpu::obstacle_in({.status = cudaErrorInsufficientDriver, .driver_version = 12080, .toolkit_version = 13000}),
      AllOf(HasSubstr("up to 12.8"), HasSubstr("with CUDA 13.0"), HasSubstr("580")));
  EXPECT_THAT(gpu::obstacle_in({.status = cudaErrorNoDevice, .driver_version = 13000}),
              HasSubstr("CUDA_VISIBLE_DEVICES"));
  EXPECT_THAT(gpu::obstacle_in({.driver_version = 13000, .major = 7, .minor = 5, .name = "Tesla T4"}),
              HasSubstr("Tesla T4 has compute capability 7.5"));
}

TEST(NvidiaDriver, MustBeAsNewAsTheToolkitOnlyAfterHopper) {
  EXPECT_EQ(gpu::obstacle_in({.driver_version = 13000, .toolkit_version = 13010, .major = 9}), "");
  EXPECT_EQ(gpu::obstacle_in({.driver_version = 13010, .toolkit_version = 13010, .major = 12}), "");
  EXPECT_THAT(gpu::obstacle_in({.driver_version = 13000, .toolkit_version = 13010, .major = 12}),
              AllOf(HasSubstr("up to 13.0"), HasSubstr("update the driver")));
}

/// Throws unless `holds`, since a death test's process reports no expectations.
void require(bool holds, const char* what) {
  if (!holds) throw Error(text("not true: ", what));
}

void run_without_a_pool() {
  setenv("HALFWEIGHT_GPU_MEMORY_POOL", "0", 1);
  const TinySpec spec{.vocab_size = kVocabSize, .max_positions = kPositions};
  Player player(spec, *tiny_tensors(spec));
  for (const std::vector<double>& row : joined(player.play({.contexts = {150}}))) require(!row.empty(), "it decodes");
  require(context().allocator().retain() == nullptr, "there is no pool");

  // PyTorch's layers allocate and free their scratch memory while a graph is being captured.
  constexpr std::size_t kValues = 1 << 20;
  const gpu::OwnedStream stream(context());
  const gpu::DeviceBuffer<int> from = gpu::upload(std::vector(kValues, 7), stream.get());
  gpu::DeviceBuffer<int> to(1);
  gpu::reset_peak_bytes();
  const std::int64_t before = gpu::peak_bytes();
  const gpu::Graph graph(stream.get(), [&] {
    const gpu::RelaxedScope relaxed;
    to = gpu::DeviceBuffer<int>(kValues);
    gpu::copy(to.data(), from.data(), kValues, stream.get());
  });
  graph.launch(stream.get());
  require(gpu::download(to.data(), kValues, stream.get()).back() == 7, "the graph runs");
  require(std::cmp_equal(gpu::peak_bytes() - before, to.bytes()), "memory is counted");
}

using GpuContext = GpuTest;

// This is how a `DeviceScope` visits another GPU than the thread's own.
TEST_F(GpuContext, IsPushedAndPoppedWithoutATrace) {
  CUcontext primary = gpu::primary_context(context().ordinal());
  std::thread([&] {
    const auto current = [] {
      CUcontext found = nullptr;
      HALFWEIGHT_DRIVER(cuCtxGetCurrent)(&found);
      return found;
    };
    ASSERT_TRUE(gpu::push_context(primary));
    EXPECT_EQ(gpu::download(gpu::upload(std::vector{7}, stream()).data(), 1, stream()).front(), 7);
    EXPECT_EQ(current(), primary);
    gpu::pop_context();
    EXPECT_EQ(current(), nullptr);
  }).join();
}

using GpuMemoryDeathTest = GpuTest;

// A process chooses its allocator once, so this takes a new one.
TEST_F(GpuMemoryDeathTest, WorksWithoutAPool) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT((run_without_a_pool(), std::exit(0)), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace halfweight::test
