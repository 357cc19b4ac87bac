// The GEMMs of `--activations fp8`, against float64 on operands that format/fp8_activations.h has rounded.
#include <map>
#include <numeric>

#include "backend/gpu/exec/fp8_runner.h"
#include "backend/gpu/kernels/elementwise/elementwise.h"
#include "backend/gpu/kernels/elementwise/rms_norm.h"
#include "backend/gpu/kernels/gemm/flat_gemm.h"
#include "base/parallel.h"
#include "format/fp8_activations.h"
#include "format/quantized_samples.h"
#include "format/samples.h"
#include "gpu/fixture.h"

namespace halfweight::test {
namespace {

using gpu::DeviceBuffer;
using gpu::pitch_of;
namespace fp8 = gpu::fp8;

constexpr std::array kTypes{DType::kBFloat16, DType::kFloat16};

TEST(Fp8Schedule, MultipliesEachItemOnceAndLeavesItsSumsWhereTheyAreRead) {
  for (const int multiprocessors : {2, 66, 132}) {
    for (const auto& [rows, columns] : {std::pair{8, 8}, {576, 1536}, {6144, 4096}, {4096, 14336}, {28672, 4096}}) {
      for (const int tokens : {65, 256, 300, 1024, 2100, 8192}) {
        const gpu::StreamK schedule =
            fp8::schedule({.multiprocessors = multiprocessors}, {.rows = rows, .columns = columns}, tokens, false);
        ASSERT_GE(schedule.chunks * schedule.chunk_tokens, tokens);
        ASSERT_LT((schedule.chunks - 1) * schedule.chunk_tokens, tokens);
        std::map<int, int> items_by_partial;
        for (int cluster = 0; cluster < multiprocessors / 2; ++cluster) {
          fp8::for_each_segment(schedule, cluster, multiprocessors / 2, [&](const fp8::Segment& segment) {
            const int partial = schedule.partial_index(segment.chunk, segment.split, segment.band);
            EXPECT_TRUE(items_by_partial.emplace(partial, segment.items).second);
          });
        }
        for (int i = 0; i < schedule.chunks * schedule.bands(); ++i) {
          const int band = i / schedule.chunks;
          int items = 0;
          for (int split = schedule.first_split(band); split <= schedule.last_split(band); ++split) {
            items += items_by_partial.at(schedule.partial_index(i % schedule.chunks, split, band));
          }
          ASSERT_EQ(items, schedule.items_per_band) << rows << " x " << columns << ", " << tokens << " tokens";
        }
      }
    }
  }
}

TEST(Fp8Schedule, KeepsGroupsToTheChunksThatApplyTheirScales) {
  const fp8::Weights grouped{.rows = 4096, .columns = 4096, .layout = {format::GroupFields::kScales, 1}};
  for (const int tokens : {256, 2048}) {
    EXPECT_LE(fp8::schedule({.multiprocessors = 132}, grouped, tokens, false).chunk_tokens, fp8::kMostGroupedTokens);
  }
}

struct Variant {
  /// If these are 0, the runner chooses.
  int chunk_tokens = 0;
  int splits = 0;
  std::optional<Activation> activation;
  /// The mean error that is allowed. An operand that was rounded in any other way would be off by 2.6%.
  double tolerance = 0.006;
};

class Fp8Gemm : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (!IsSkipped() && !gpu::has_fp8_gemm(context().device())) GTEST_SKIP() << "FP8 GEMMs need Hopper's kernels";
  }

  /// A matrix on the GPU, with the weights that an FP8 GEMM must use.
  struct Matrix {
    std::string name;
    gpu::PackedMatrix packed;
    gpu::Fp8Matrix fp8;
    std::vector<float> weights;
  };

  [[nodiscard]] Matrix load(const std::string& name, gpu::PackedMatrix packed) const {
    gpu::Fp8Matrix fp8 = gpu::Fp8Matrix::of(packed, stream()).value();  // NOLINT(bugprone-unchecked-optional-access)
    const int pitch = pitch_of(packed.columns);
    const DeviceBuffer<Half> plain(static_cast<std::size_t>(packed.rows) * pitch);
    gpu::launch_expand(packed, 0, packed.rows, plain.data(), stream());
    std::vector<float> weights = rounded(gpu::download(plain.data(), plain.size(), stream()), packed);
    return {name, std::move(packed), std::move(fp8), std::move(weights)};
  }

  [[nodiscard]] Matrix load(const QuantizedSample& sample, DType dtype) const {
    Matrix matrix = load(sample.name,
                         gpu::pack(sample.quantization, sample.stored, sample.columns, dtype, Format::kAuto, stream()));
    const std::vector<std::int32_t>& order = sample.quantization.column_order;
    const std::vector<float> stored = std::exchange(matrix.weights, sample.weights());
    for (int row = 0; row < sample.rows && !format::keeps_fp8_levels(sample.quantization); ++row) {
      const std::span weights =
          std::span(matrix.weights).subspan(row * std::size_t{1} * sample.columns, sample.columns);
      // The decoder applies a row's only scale in float32, so the weights have not been rounded to 16 bits.
      if (sample.quantization.group_size == 0) format::round_to_fp8(weights);
      for (int i = 0; i < sample.columns && sample.quantization.group_size != 0; ++i) {
        weights[order.empty() ? i : order[i]] = stored[(row * sample.columns) + i];
      }
    }
    EXPECT_EQ(matrix.fp8.least_tokens, format::least_fp8_tokens(sample.quantization));
    return matrix;
  }

  /// Rows of the matrix or of its input, without their padding and rounded to FP8.
  static std::vector<float> rounded(const std::vector<Half>& rows, const gpu::PackedMatrix& matrix) {
    std::vector<float> values;
    for (auto row = rows.begin(); row != rows.end(); row += pitch_of(matrix.columns)) {
      std::transform(row, row + matrix.columns, std::back_inserter(values),
                     [&](Half value) { return to_float(value, matrix.dtype); });
      format::round_to_fp8(std::span(values).last(matrix.columns));
    }
    return values;
  }

  /// Tokens differ in size, and some have an outlier. The padding is NaN, which no GEMM may read.
  static std::vector<Half> random_input(int tokens, const gpu::PackedMatrix& matrix) {
    std::mt19937 random(tokens);
    std::normal_distribution<float> normal(0, 0.1F);
    std::vector<Half> x;
    for (int token = 0; token < tokens; ++token) {
      for (int column = 0; column < pitch_of(matrix.columns); ++column) {
        const float value = std::ldexp(normal(random), -(token % 5)) * (token % 7 == 0 && column == 3 ? 1000.F : 1);
        x.push_back(to_half(column < matrix.columns ? value : NAN, matrix.dtype));
      }
    }
    return x;
  }

  static float bias_of(std::int64_t row) { return static_cast<float>((row % 13) - 6) / 256; }

  /// [token][pitch], and one more row, which must stay NaN.
  [[nodiscard]] std::vector<float> multiply(const Matrix& matrix, const std::vector<Half>& x,
                                            const Variant& variant) const {
    const int tokens = static_cast<int>(x.size()) / pitch_of(matrix.packed.columns);
    std::vector<float> bias(pitch_of(matrix.packed.rows));
    for (int row = 0; row < matrix.packed.rows; ++row) bias[row] = bias_of(row);
    const DeviceBuffer<float> device_bias = gpu::upload(bias, stream());
    const DeviceBuffer<Half> device_x = gpu::upload(x, stream());
    const Activation activation = variant.activation.value_or(Activation::kNone);
    const DeviceBuffer<float> out((tokens + 1) * bias.size() / inputs_of(activation));
    gpu::check(cudaMemsetAsync(out.data(), 0xFF, out.bytes(), stream()), "testing");
    Half* const halves = variant.activation ? reinterpret_cast<Half*>(out.data()) : nullptr;

    gpu::Fp8Runner runner(stream().device());
    runner.reserve(matrix.packed, matrix.fp8, std::max(tokens, matrix.fp8.least_tokens), halves != nullptr);
    gpu::Fp8Gemm gemm =
        runner.plan(matrix.packed, matrix.fp8, device_x.data(), tokens, {device_bias.data(), activation, halves});
    DeviceBuffer<Half> sums;
    if (gpu::StreamK& schedule = gemm.problem.schedule; variant.chunk_tokens > 0) {
      schedule.chunk_tokens = variant.chunk_tokens;
      schedule.chunks = ceil_div(tokens, variant.chunk_tokens);
      schedule.splits = variant.splits;
      sums = DeviceBuffer<Half>(schedule.floats());
      gemm.problem.sums = sums.data();
    }
    runner.launch(gemm, stream());
    if (halves == nullptr) {
      gpu::launch_sum(sums_of(gemm.problem), tokens, out.data(), stream());
      return gpu::download(out.data(), out.size(), stream());
    }
    std::vector<float> values;
    for (const Half value : gpu::download(halves, out.size(), stream())) {
      values.push_back(to_float(value, matrix.packed.dtype));
    }
    return values;
  }

  /// An output, and the size to which its error should be proportional.
  struct Expected {
    double value = 0;
    double size = 0;
  };

  static Expected sum_of(std::span<const float> weights, const float* x, double bias) {
    Expected sum{bias, bias * bias};
    for (std::size_t column = 0; column < weights.size(); ++column) {
      const double term = double{weights[column]} * x[column];
      sum.value += term, sum.size += term * term;
    }
    return {sum.value, std::max(std::sqrt(sum.size), std::abs(sum.value))};
  }

  static Expected activated(Activation activation, Expected gate, Expected up) {
    if (activation == Activation::kNone) return gate;
    if (activation == Activation::kRelu) return {std::max(gate.value, 0.0), gate.size};
    const double g = gate.value;
    const double argument = activation == Activation::kGeGlu ? g * (kGeluLinear + (kGeluCubic * g * g)) : g;
    return {g / (1 + std::exp(-argument)) * up.value, 2 * gate.size * up.size};
  }

  void check(const Matrix& matrix, const std::vector<Half>& x, const Variant& variant = {}) const {
    const auto [rows, columns, codec, dtype] = matrix.packed.shape();
    const std::vector<float> inputs = rounded(x, matrix.packed);
    const std::int64_t tokens = std::ssize(inputs) / columns;
    SCOPED_TRACE(text(matrix.name, ", ", label({codec, dtype}), ", ", tokens, " tokens in chunks of ",
                      variant.chunk_tokens, ", ", variant.splits, " splits"));
    const std::vector<float> y = multiply(matrix, x, variant);
    const Activation activation = variant.activation.value_or(Activation::kNone);
    const bool gates = inputs_of(activation) == 2;
    const int outputs = rows / inputs_of(activation);
    std::vector<double> errors(tokens * outputs);
    parallel_for(tokens, [&, columns = columns](std::int64_t token) {
      const auto sum = [&](std::int64_t row) {
        return sum_of(std::span(matrix.weights).subspan(row * columns, columns), &inputs[token * columns],
                      bias_of(row));
      };
      for (int i = 0; i < outputs; ++i) {
        const Expected expected =
            gates ? activated(activation, sum(gpu::gate_row(i)), sum(gpu::gate_row(i) + gpu::kGatedRows))
                  : activated(activation, sum(i), {});
        constexpr double kSmallestNormalFloat16 = 0x1p-14;
        errors[(token * outputs) + i] =
            (y[(token * pitch_of(outputs)) + i] - expected.value) / (expected.size + kSmallestNormalFloat16);
      }
    });
    const double squares = std::inner_product(errors.begin(), errors.end(), errors.begin(), 0.0);
    EXPECT_LT(std::sqrt(squares / static_cast<double>(errors.size())), variant.tolerance);
    EXPECT_EQ(std::ranges::count_if(errors, [](double error) { return !(std::abs(error) < 0.05); }), 0);
    EXPECT_TRUE(std::ranges::all_of(std::span(y).last(pitch_of(outputs)), [](float v) { return std::isnan(v); }));
  }

  [[nodiscard]] Matrix fp8_matrix(int rows, int columns, DType dtype, int group_size = 0) const {
    return load(quantized_sample({format::LevelType::kFp8, group_size}, rows, columns, dtype), dtype);
  }
};

TEST_F(Fp8Gemm, MultipliesWithEveryChunkAndSplit) {
  // Three bands, the last of them short, and more columns than one span.
  const Matrix matrix = fp8_matrix(584, 2300, DType::kBFloat16);
  const std::vector<Half> x = random_input(301, matrix.packed);
  for (const int chunk_tokens : fp8::kChunkTokens) {
    for (const int splits : {1, 3, 7, 54}) check(matrix, x, {chunk_tokens, splits});
  }
}

TEST_F(Fp8Gemm, TakesManyTurnsAndAnyShape) {
  for (const auto& [rows, columns, tokens] : {std::tuple{1, 1, 65}, {7, 129, 130}, {65, 127, 257}, {4100, 136, 2500}}) {
    const Matrix matrix = fp8_matrix(rows, columns, DType::kBFloat16);
    check(matrix, random_input(tokens, matrix.packed));
  }
}

// A block's output is still on its way out of shared memory while the next segment is multiplied.
TEST_F(Fp8Gemm, GoesFromOneSegmentToTheNext) {
  for (const auto& [columns, group_size] : {std::pair{100, 0}, {400, 0}, {400, 128}, {1100, 0}}) {
    const Matrix matrix = fp8_matrix(2320, columns, DType::kBFloat16, group_size);
    const std::vector<Half> x = random_input(columns > 1000 ? 130 : 1900, matrix.packed);
    check(matrix, x, {group_size == 0 ? 256 : 192, columns > 1000 ? 1 : 10, Activation::kRelu});
    check(matrix, x, {128, 7});
  }
}

TEST_F(Fp8Gemm, AppliesEachActivation) {
  for (const DType dtype : kTypes) {
    const Sample sample = random_sample(592, 200, dtype, uniform(1));
    const format::Quantization rounding{.type = format::LevelType::kFp8};
    const Matrix matrix =
        load({sample.name, 592, 200, rounding, quantize(rounding, sample.weights, sample.columns, dtype)}, dtype);
    std::vector<Half> x = random_input(301, matrix.packed);
    for (Half& value : x) value = to_half(std::clamp(to_float(value, dtype), -1.F, 1.F), dtype);
    for (const Activation activation :
         {Activation::kSwiGlu, Activation::kGeGlu, Activation::kRelu, Activation::kNone}) {
      for (const int chunk_tokens : fp8::kChunkTokens) check(matrix, x, {chunk_tokens, 3, activation});
      check(matrix, x, {128, 5, activation});
    }
  }
}

TEST_F(Fp8Gemm, KeepsTheLevelsOfFp8GroupsWhereItCan) {
  for (const DType dtype : kTypes) {
    for (const QuantizedKind& kind : every_kind(format::LevelType::kFp8)) {
      QuantizedSample sample = quantized_sample(kind, 136, 700, dtype);
      if (kind.group_size == 256) sample.shuffle_columns();
      const Matrix matrix = load(sample, dtype);
      for (const int chunk_tokens : {128, 160, 192}) check(matrix, random_input(200, matrix.packed), {chunk_tokens, 2});
    }
  }
}

TEST_F(Fp8Gemm, DecodesInt4WeightsAndRoundsThem) {
  for (const DType dtype : kTypes) {
    for (int turn = 0; const QuantizedKind& kind : every_kind(format::LevelType::kInt4)) {
      QuantizedSample sample = quantized_sample(kind, 136, 700, dtype);
      if (kind.group_size == 64) sample.shuffle_columns();
      const Matrix matrix = load(sample, dtype);
      check(matrix, random_input(200, matrix.packed), {fp8::kChunkTokens[turn++ % fp8::kChunkTokens.size()], 2});
    }
  }
}

TEST_F(Fp8Gemm, RoundsTheWeightsOfEveryOtherCodec) {
  for (const auto& [codec, dtype] : every_coding()) {
    if (codec.values == format::ValueCode::kFp8) continue;
    const Sample sample =
        suited_to(codec, random_sample(136, 300, dtype, uniform(codec.mask == format::Mask::kDense ? 1 : 0.5)));
    const DeviceBuffer<Half> weights = gpu::upload(sample.weights, stream());
    const Matrix matrix =
        load(sample.name, gpu::pack(weights.data(), sample.rows, sample.columns, dtype, codec, stream()));
    check(matrix, random_input(140, matrix.packed));
  }
}

// The tensor cores' own accumulators would lose much of these sums, which are the worst case for their truncation.
TEST_F(Fp8Gemm, AddsUpLongRowsOfOneSign) {
  constexpr int kColumns = 28672;
  QuantizedSample sample = quantized_sample({format::LevelType::kFp8}, 16, kColumns, DType::kBFloat16);
  for (std::uint8_t& level : sample.stored.levels) level = 0x60 + (level % 16);
  const Matrix matrix = load(sample, DType::kBFloat16);
  std::vector<Half> x = random_input(65, matrix.packed);
  for (Half& value : x) value = format::magnitude_of(value);
  for (const int chunk_tokens : {128, 256})
    check(matrix, x, {.chunk_tokens = chunk_tokens, .splits = 1, .tolerance = 0.025});
}

TEST_F(Fp8Gemm, GivesNanOnlyToTokensThatWereNotFinite) {
  const Matrix matrix = fp8_matrix(64, 256, DType::kFloat16);
  std::vector<Half> x = random_input(70, matrix.packed);
  x[(1 * 256) + 9] = to_half(INFINITY, DType::kFloat16);
  x[(2 * 256) + 200] = to_half(NAN, DType::kFloat16);
  x[(3 * 256) + 17] = to_half(65504, DType::kFloat16);
  std::fill_n(&x[std::size_t{4} * 256], 256, Half{0});
  const std::vector<float> y = multiply(matrix, x, {});
  for (int i = 0; i < 70 * 64; ++i) ASSERT_EQ(std::isfinite(y[i]), i / 64 != 1 && i / 64 != 2) << i;
}

TEST_F(Fp8Gemm, RoundsANormsOutputOnItsWay) {
  constexpr int kTokens = 150;
  for (const auto& [columns, dtype] :
       {std::pair{100, kTypes[1]}, {4096, kTypes[0]}, {5120, kTypes[1]}, {9000, kTypes[0]}}) {
    const Matrix matrix = fp8_matrix(16, columns, dtype);
    std::vector<float> values;
    for (const Half value : random_input(kTokens, matrix.packed)) {
      values.push_back(std::isnan(to_float(value, dtype)) ? 0 : to_float(value, dtype));
    }
    const DeviceBuffer<float> residual = gpu::upload(values, stream());
    const DeviceBuffer<Half> normed(values.size());
    const gpu::NormArguments norm{.residual = residual.data(),
                                  .hidden_size = columns,
                                  .dtype = dtype,
                                  .weight = residual.data() + pitch_of(columns),
                                  .epsilon = 1e-5F,
                                  .out = normed.data()};
    gpu::Fp8Runner runner(stream().device());
    runner.reserve(matrix.packed, matrix.fp8, kTokens, false);
    const DeviceBuffer<float> out(std::size_t{kTokens} * 16);
    const auto result = [&](const Half* x) {
      const gpu::Fp8Gemm gemm = runner.plan(matrix.packed, matrix.fp8, x, kTokens, {});
      runner.launch(gemm, stream());
      gpu::launch_sum(sums_of(gemm.problem), kTokens, out.data(), stream());
      return gpu::download(out.data(), out.size(), stream());
    };
    runner.normalize(norm, kTokens, stream());
    const std::vector<float> fused = result(nullptr);
    gpu::launch_norm<gpu::KernelSet::kPortable>(norm, kTokens, stream());
    const std::vector<float> separate = result(normed.data());
    // The two norms add up their squares in different orders, which can tip a rare value to its other neighbour.
    const auto same = std::inner_product(fused.begin(), fused.end(), separate.begin(), 0, std::plus{}, std::equal_to{});
    EXPECT_GT(same, 0.95 * kTokens * 16) << columns << " columns";
    EXPECT_NE(fused.back(), 0);
  }
}

TEST_F(Fp8Gemm, HasANormForItsSumsThatAgreesWithTheGeneralOne) {
  constexpr int kTokens = 150;
  for (const auto& [size, dtype] :
       {std::pair{128, kTypes[0]}, {896, kTypes[1]}, {4096, kTypes[0]}, {16384, kTypes[0]}}) {
    const Matrix writer = fp8_matrix(size, 640, dtype);
    const Matrix reader = fp8_matrix(16, size, dtype);
    std::vector<float> values;
    for (const Half value : random_input(kTokens, reader.packed)) values.push_back(to_float(value, dtype));
    const DeviceBuffer<float> weight =
        gpu::upload(std::vector(values.begin() + size, values.begin() + (2L * size)), stream());
    const DeviceBuffer<Half> x = gpu::upload(random_input(kTokens, writer.packed), stream());
    const DeviceBuffer<Half> normed(values.size());
    const DeviceBuffer<Half> levels(fp8::Input::level_count(kTokens, size) / 2);
    const DeviceBuffer<Half> scales(fp8::Input::scale_count(kTokens));
    const fp8::Input rounded{reinterpret_cast<std::uint8_t*>(levels.data()), scales.data()};
    gpu::Fp8Runner runner(stream().device());
    runner.reserve(writer.packed, writer.fp8, kTokens, false);
    gpu::Fp8Gemm gemm = runner.plan(writer.packed, writer.fp8, x.data(), kTokens, {});
    gemm.problem.schedule.splits = size == 4096 ? 16 : (5 * gemm.problem.schedule.bands() / 2) + 1;
    const DeviceBuffer<Half> sums(gemm.problem.schedule.floats());
    gemm.problem.sums = sums.data();
    runner.launch(gemm, stream());

    // Returns the residual followed by the output.
    const auto after = [&, size = size, dtype = dtype](const auto& launch) {
      const DeviceBuffer<float> residual = gpu::upload(values, stream());
      launch(gpu::NormArguments{.residual = residual.data(),
                                .hidden_size = size,
                                .dtype = dtype,
                                .addend = sums_of(gemm.problem),
                                .weight = weight.data(),
                                .epsilon = 1e-5F,
                                .out = normed.data()});
      std::vector<float> results = gpu::download(residual.data(), residual.size(), stream());
      for (const Half value : gpu::download(normed.data(), normed.size(), stream()))
        results.push_back(to_float(value, dtype));
      return results;
    };
    const auto plain = [&](const fp8::Input& to) {
      return after([&](const gpu::NormArguments& norm) {
        ASSERT_TRUE(is_plain_rms_norm(norm));
        gpu::launch_rms_norm(norm, kTokens, to, stream());
      });
    };
    const auto read = [&](const DeviceBuffer<Half>& buffer) {
      return gpu::download(buffer.data(), buffer.size(), stream());
    };
    const std::vector<float> found = plain({});
    fp8::launch_quantize(normed.data(), kTokens, size, dtype, rounded, stream());
    const auto separate = std::pair(read(levels), read(scales));
    gpu::check(cudaMemsetAsync(levels.data(), 0, levels.bytes(), stream()), "testing");
    gpu::check(cudaMemsetAsync(scales.data(), 0, scales.bytes(), stream()), "testing");
    plain(rounded);
    EXPECT_TRUE(std::pair(read(levels), read(scales)) == separate) << size;
    const std::vector<float> expected = after(
        [&](const gpu::NormArguments& norm) { gpu::launch_norm<gpu::KernelSet::kPortable>(norm, kTokens, stream()); });
    for (std::size_t i = 0; i < found.size(); ++i) {
      ASSERT_NEAR(found[i], expected[i], (std::abs(expected[i]) * (i < values.size() ? 1e-6 : 0x1p-7)) + 1e-5) << size;
    }
  }
}

TEST_F(Fp8Gemm, MultipliesPlainOperandsToo) {
  constexpr DType kType = DType::kBFloat16;
  for (const auto& [rows, columns, tokens] :
       {std::tuple{16, 7, 128}, {592, 1100, 150}, {2320, 200, 1900}, {8448, 72, 445}}) {
    const gpu::PackedMatrix shape{.rows = rows, .columns = columns};
    const std::vector<Half> weights = random_input(rows, shape);
    const std::vector<Half> x = random_input(tokens, shape);
    std::vector<float> bias(rows);
    for (int row = 0; row < rows; ++row) bias[row] = bias_of(row);
    const auto device_weights = gpu::upload(weights, stream());
    const auto device_x = gpu::upload(x, stream());
    const auto device_bias = gpu::upload(bias, stream());
    const int pitch = (rows / 2) + 8;
    const DeviceBuffer<Half> out(static_cast<std::size_t>(tokens) * pitch);
    fp8::launch_gemm({device_weights.data(),
                      device_x.data(),
                      rows,
                      columns,
                      tokens,
                      {device_bias.data(), Activation::kSwiGlu, out.data()},
                      pitch},
                     stream());
    const std::vector<Half> y = gpu::download(out.data(), out.size(), stream());

    const auto widened = [](const std::vector<Half>& halves) {
      std::vector<float> values(halves.size());
      std::ranges::transform(halves, values.begin(), [](Half value) { return to_float(value, kType); });
      return values;
    };
    const std::vector<float> wide_weights = widened(weights);
    const std::vector<float> wide_x = widened(x);
    std::vector<int> wrong(tokens);
    parallel_for(tokens, [&, columns = columns](std::int64_t token) {
      const auto sum = [&](std::int64_t row) {
        return sum_of({&wide_weights[row * pitch_of(columns)], static_cast<std::size_t>(columns)},
                      &wide_x[token * pitch_of(columns)], bias[row]);
      };
      for (int i = 0; i < pitch; ++i) {
        const int row = gpu::gate_row(i);
        const Expected expected =
            i < pitch - 8 ? activated(Activation::kSwiGlu, sum(row), sum(row + gpu::kGatedRows)) : Expected{};
        if (!(std::abs(to_float(y[(token * pitch) + i], kType) - expected.value) <= expected.size * 0x1p-6))
          ++wrong[token];
      }
    });
    EXPECT_EQ(std::ranges::max(wrong), 0) << rows << " x " << columns;
  }
}

}  // namespace
}  // namespace halfweight::test
