// The GEMMs that expand a matrix for the vendor's library.
#include "backend/gpu/exec/gemm_runner.h"
#include "backend/gpu/kernels/elementwise/elementwise.h"
#include "backend/gpu/runtime/graph.h"
#include "format/samples.h"
#include "gpu/fixture.h"

namespace halfweight::test {
namespace {

/// The parameter is the matrix's rows. The larger one is expanded in two slabs.
class LibraryGemm : public GpuTest, public testing::WithParamInterface<int> {};
INSTANTIATE_TEST_SUITE_P(Rows, LibraryGemm, testing::Values(1040, 33808));

TEST_P(LibraryGemm, RoundsItsSumsOnlyWhereItMay) {
  if (!gpu::Blas::available()) GTEST_SKIP() << gpu::Blas::name() << " is not installed";
  constexpr DType kType = DType::kBFloat16;
  constexpr int kColumns = 4000;
  constexpr int kTokens = 130;
  const int rows = GetParam();
  // The matrix repeats the rows of x, which is quicker than drawing all of its own.
  const gpu::DeviceBuffer<Half> x =
      gpu::upload(random_sample(kTokens, kColumns, kType, uniform(0.5)).weights, stream());
  const gpu::DeviceBuffer<Half> weights(ceil_div(rows, kTokens) * x.size());
  for (std::size_t at = 0; at < weights.size(); at += x.size())
    gpu::copy(weights.data() + at, x.data(), x.size(), stream());
  const gpu::PackedMatrix matrix = gpu::pack(weights.data(), rows, kColumns, kType, named("bitmap16"), stream());
  const gpu::DeviceBuffer<float> out(std::size_t{kTokens} * rows);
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
  const auto bound = [](float value) { return (std::abs(value) * 0x1p-7) + 0.01; };
  for (std::size_t i = 0; i < exact.size(); ++i) ASSERT_NEAR(rounded[i], exact[i], bound(exact[i])) << i;
  // A fused epilogue starts from sums of its own, which may have been rounded the other way.
  for (int i = 0; i < std::ssize(gated); ++i) {
    const float gate = rounded[gpu::gate_row(i)];
    const float up = rounded[gpu::gate_row(i) + gpu::kGatedRows];
    const float expected = gate / (1 + std::exp(-gate)) * up;
    ASSERT_NEAR(to_float(gated[i], kType), expected, 4 * bound((1 + std::abs(gate)) * (1 + std::abs(up)))) << i;
  }
}

class ExpandedGemms : public GpuTest {};

// Each GEMM takes far longer than an expansion, which would otherwise overwrite the weights that it reads.
TEST_F(ExpandedGemms, GiveTheSameSumsWhenTheNextMatrixIsExpandedMeanwhile) {
  if (!gpu::Blas::available()) GTEST_SKIP() << gpu::Blas::name() << " is not installed";
  constexpr DType kType = DType::kBFloat16;
  constexpr int kColumns = 1024;
  constexpr int kTokens = 2048;
  const gpu::DeviceBuffer<Half> x =
      gpu::upload(random_sample(kTokens, kColumns, kType, uniform(0.5)).weights, stream());
  std::vector<gpu::PackedMatrix> matrices;
  std::vector<gpu::GemmUse> uses;
  gpu::Tuning tuning;
  for (const int rows : {1024, 64, 1536, 520, 1000}) {
    const Half* const weights = gpu::row_at(x.data(), kTokens - rows, kColumns);
    const gpu::MatrixShape shape =
        matrices.emplace_back(gpu::pack(weights, rows, kColumns, kType, named("bitmap16"), stream())).shape();
    uses.push_back({.matrix = shape, .max_tokens = kTokens, .may_expand_ahead = true});
    tuning.matrices[shape] = {};
  }
  const gpu::GemmRunner runner(context(), uses, tuning);
  const gpu::DeviceBuffer<float> out(std::size_t{kTokens} * 4144);
  const auto enqueue = [&](bool ahead) {
    gpu::check(cudaMemsetAsync(out.data(), 0, out.bytes(), stream()), "testing");
    float* to = out.data();
    for (const gpu::PackedMatrix& matrix : matrices) {
      gpu::Gemm gemm{&matrix, x.data(), kTokens, runner.planner().schedule(matrix.shape(), kTokens)};
      if (ahead && &matrix != &matrices.back()) gemm.next = &matrix + 1;
      runner.launch(gemm, stream());
      gpu::launch_sum(sums_of(gemm, runner.partials()), kTokens, to, stream());
      to = gpu::row_at(to, kTokens, matrix.rows);
    }
  };
  const auto sums = [&] { return gpu::download(out.data(), out.size(), stream()); };
  enqueue(false);
  const std::vector<float> expected = sums();

  const gpu::Graph graph(stream(), [&] { enqueue(true); });
  for (int round = 0; round < 2; ++round) {
    graph.launch(stream());
    EXPECT_TRUE(sums() == expected) << "as a graph";
    enqueue(true);
    EXPECT_TRUE(sums() == expected);
  }
}

}  // namespace
}  // namespace halfweight::test
