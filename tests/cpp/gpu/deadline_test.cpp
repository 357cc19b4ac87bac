// A wait that never ends must end in an error. That ruins the process's CUDA context, so each case has a process of its
// own. The kernels of this program give up after about half a second.
#include <cstdlib>
#include <functional>
#include <iostream>

#include "backend/gpu/exec/fuse.h"
#include "gpu/player.h"
#include "gpu/stuck_kernels.h"

namespace halfweight::test {
namespace {

using Wait = std::function<void(gpu::Stream)>;

/// Exits with status 1 and the error's message, if there is an error.
[[noreturn]] void run_and_exit(const Wait& wait) {
  try {
    wait(gpu::OwnedStream(context()).get());
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
    std::exit(1);
  }
  std::exit(0);
}

class GpuDeadlineDeathTest : public GpuTest {
 protected:
  static void expect_timeout(const Wait& wait) {
    if (!runs(gpu::KernelSet::kHopper)) GTEST_SKIP() << "only Hopper's kernels have a copy for tests";
    GTEST_FLAG_SET(death_test_style, "threadsafe");  // CUDA does not survive a bare fork.
    EXPECT_EXIT(run_and_exit(wait), testing::ExitedWithCode(1), "a kernel waited too long");
  }
};

TEST_F(GpuDeadlineDeathTest, EndsAWaitForAMailbox) {
  expect_timeout([](gpu::Stream stream) {
    const gpu::DeviceBuffer<float> box = gpu::make_mailboxes(1);
    launch_stuck_on_mailbox(box.data(), stream);
    gpu::synchronize(stream);
  });
}

TEST_F(GpuDeadlineDeathTest, EndsAWaitForABarrier) {
  expect_timeout([](gpu::Stream stream) {
    launch_stuck_on_barrier(stream);
    gpu::synchronize(stream);
  });
}

TEST_F(GpuDeadlineDeathTest, EndsAPersistentKernelWhoseInputNeverArrives) {
  expect_timeout([](gpu::Stream stream) {
    constexpr int kSide = 256;
    const gpu::DeviceBuffer<Half> zeros(std::size_t{kSide} * kSide);
    const gpu::PackedMatrix matrix = gpu::pack(zeros.data(), kSide, kSide, DType::kBFloat16, format::Codec{}, stream);
    const gpu::GemmPlanner planner(stream.device(), std::array{gpu::GemmUse{matrix.shape(), 1}});
    const gpu::DeviceBuffer<float> empty_input = gpu::make_mailboxes(kSide);
    const gpu::DeviceBuffer<std::byte> arena(gpu::kArenaBytes);
    const gpu::persistent::ModelKernel kernel{.heads = {1, 1, 64}, .hidden_size = kSide};
    const gpu::Gemm gemm{&matrix, reinterpret_cast<Half*>(empty_input.data()), 1, planner.schedule(matrix.shape(), 1)};
    const auto fused = gpu::fuse({gpu::Launch{gemm}}, kernel, stream.device(), arena.data());
    kernel.launch(*std::get<gpu::PersistentLaunch>(fused.front()).args, matrix.mean_tile(), stream);
    gpu::synchronize(stream);
  });
}

}  // namespace
}  // namespace halfweight::test
