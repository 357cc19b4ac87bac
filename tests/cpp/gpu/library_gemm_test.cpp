// The GEMMs that expand a matrix for the vendor's library and let it round its sums, against those that keep float32.
#include "backend/gpu/exec/gemm_runner.h"
#include "backend/gpu/kernels/elementwise/elementwise.h"
#include "format/samples.h"
#include "gpu/fixture.h"

namespace halfweight::test {
namespace {

using LibraryGemm = GpuTest;

TEST_F(LibraryGemm, RoundsItsSumsOnlyWhereItMay) {
  if (!gpu::Blas::available()) GTEST_SKIP() << gpu::Blas::name() << " is not installed";
  constexpr DType kType = DType::kBFloat16;
  constexpr int kRows = 4208;
  constexpr int kColumns = 136;
  constexpr int kTokens = 130;
  const auto on_gpu = [&](int rows) {
    return gpu::upload(random_sample(rows, kColumns, kType, uniform(0.5)).weights, stream());
  };
  const gpu::PackedMatrix matrix = gpu::pack(on_gpu(kRows).data(), kRows, kColumns, kType, named("bitmap16"), stream());
  const gpu::DeviceBuffer<Half> x = on_gpu(kTokens);
  const gpu::DeviceBuffer<float> out(std::size_t{kTokens} * kRows);
  const gpu::DeviceBuffer<Half> activated(out.size() / 2);
  const auto multiply = [&](bool may_round_sums) {
    const gpu::GemmUse use{.matrix = matrix.shape(), .max_tokens = kTokens, .may_round_sums = may_round_sums};
    const gpu::GemmRunner runner(context(), std::array{use}, {.matrices = {{matrix.shape(), {}}}});
    gpu::launch_sum(runner.multiply(matrix, x.data(), kTokens, {}, stream()), kTokens, out.data(), stream());
    runner.multiply(matrix, x.data(), kTokens, {.activation = Activation::kSwiGlu, .out = activated.data()}, stream());
    return gpu::download(out.data(), out.size(), stream());
  };
  const std::vector<float> exact = multiply(false);
  const std::vector<float> rounded = multiply(true);
  const std::vector<Half> gated = gpu::download(activated.data(), activated.size(), stream());

  EXPECT_NE(exact, rounded);
  const auto bound = [](float value) { return (std::abs(value) * 0x1p-7) + 1e-5; };
  for (std::size_t i = 0; i < exact.size(); ++i) ASSERT_NEAR(rounded[i], exact[i], bound(exact[i])) << i;
  for (int i = 0; i < std::ssize(gated); ++i) {
    const float gate = rounded[gpu::gate_row(i)];
    const float expected = gate / (1 + std::exp(-gate)) * rounded[gpu::gate_row(i) + gpu::kGatedRows];
    ASSERT_NEAR(to_float(gated[i], kType), expected, bound(expected)) << i;
  }
}

}  // namespace
}  // namespace halfweight::test
