// Matrices that are quantized in their checkpoint, or rounded to int4 or FP8 at load.
#include "cpu/gemm.h"
#include "format/quantized_samples.h"
#include "support/codecs.h"

namespace halfweight::test {
namespace {

using cpu::Matrix;
using format::LevelType;

constexpr std::array kLevelTypes = {LevelType::kInt4, LevelType::kInt8, LevelType::kFp8, LevelType::kFp4};

template <typename T>
std::vector<T> rows_of(const std::vector<T>& all, std::int64_t rows, std::int64_t first, std::int64_t count) {
  const std::int64_t width = std::ssize(all) / rows;
  return {all.begin() + (first * width), all.begin() + ((first + count) * width)};
}

Matrix pack(const QuantizedSample& sample, Format format = Format::kAuto) {
  const auto read = [&](std::int64_t first, std::int64_t count, format::QuantizedRows& out) {
    out = {rows_of(sample.stored.levels, sample.rows, first, count),
           rows_of(sample.stored.scales, sample.rows, first, count),
           rows_of(sample.stored.zero_points, sample.rows, first, count)};
  };
  return {sample.rows, sample.columns, DType::kBFloat16, format, sample.quantization, read};
}

QuantizedSample sample_of(LevelType type, int rows, int columns, const Density& density = uniform(1)) {
  return quantized_sample({type, 64, !is_float(type)}, rows, columns, DType::kBFloat16, density);
}

class QuantizedGemm : public GemmTest {
 protected:
  static void check(const QuantizedSample& sample, std::initializer_list<std::int64_t> batches) {
    const Matrix matrix = pack(sample);
    SCOPED_TRACE(text(name_of(matrix.view().codec), ", ", sample.name));
    expect_weights(matrix, sample.weights(), batches);
  }
};

TEST_P(QuantizedGemm, EveryKindOfGroupInEitherOrder) {
  for (const LevelType type : kLevelTypes) {
    for (const QuantizedKind& kind : every_kind(type)) {
      QuantizedSample sample =
          quantized_sample(kind, 45, 555, kind.has_zero_points ? DType::kFloat16 : DType::kBFloat16);
      check(sample, {1, 14});
      sample.shuffle_columns();
      check(sample, {2, 9});
    }
  }
}

TEST_P(QuantizedGemm, EveryKindOfMask) {
  for (const auto& [name, density] : every_mask()) {
    SCOPED_TRACE(name);
    for (const LevelType type : kLevelTypes) check(sample_of(type, 100, 300, density), {1, 14});
    check(quantized_sample({.type = LevelType::kInt8}, 100, 300, DType::kFloat16, density), {1, 14});
  }
}

TEST_P(QuantizedGemm, OddShapesAndEveryTileHeight) {
  for (const LevelType type : kLevelTypes) {
    for (const int rows : {1, 31, 32, 33, 577}) {
      for (const int columns : {1, 7, 32, 127, 128, 129}) check(sample_of(type, rows, columns), {1, 5});
    }
    check(sample_of(type, 40, 140), {2, 3, 4, 6, 7, 8, 9, 10, 11, 12, 13, 25, 192, 193, 400});
    check(sample_of(type, 1100, 350), {190});  // Inputs this large are shared by several panels.
  }
}

TEST_P(QuantizedGemm, AGroupedGemmGivesEachTokenItsOwnSliceOfTheMatrix) {
  constexpr std::int64_t kRows = 128;
  constexpr std::int64_t kColumns = 160;
  constexpr std::int64_t kTokens = 211;
  const auto check_slices = [](const Matrix& matrix) {
    SCOPED_TRACE(name_of(matrix.view().codec));
    const std::vector<float> x = random_values(kTokens * kColumns);
    const std::vector<float> whole = multiply(matrix, x);
    const std::array slices = {matrix.view().slice(3 * kRows, kRows), matrix.view().slice(0, kRows),
                               matrix.view().slice(kRows, kRows)};
    const std::array<cpu::GemmGroup, 3> groups = {
        {{slices.data(), {}, 0, 1}, {&slices[1], {}, 1, 200}, {&slices[2], {}, 201, 10}}};
    std::vector<int> tokens(kTokens);
    std::iota(tokens.rbegin(), tokens.rend(), 0);
    cpu::Multiplier multiplier(kernels(), kTokens, kColumns);
    multiplier.gather_input(x.data(), tokens, kColumns);
    std::vector<float> y(kTokens * kRows);
    multiplier.multiply(groups, y.data(), cpu::Write::kSet);
    for (std::int64_t t = 0; t < kTokens; ++t) {
      const int slice = t == 0 ? 3 : static_cast<int>(t > 200);
      ASSERT_TRUE(rows_of(y, kTokens, t, 1) == rows_of(whole, 4 * kTokens, (4 * tokens[t]) + slice, 1)) << t;
    }
  };
  for (const LevelType type : kLevelTypes) check_slices(pack(sample_of(type, 4 * kRows, kColumns)));
  const std::vector<float> weights = sample_of(LevelType::kInt8, 4 * kRows, kColumns, uniform(0.5)).weights();
  const auto read = [&](std::int64_t first_row, std::span<Half> out) {
    for (std::size_t i = 0; i < out.size(); ++i)
      out[i] = to_half(weights[(first_row * kColumns) + i], DType::kBFloat16);
  };
  for (const Storage storage : {Storage(Format::kDense), Storage(Format::kBitmap), Storage(Format::kThreeLayer),
                                Storage(Format::kBitmap, Values::kInt8)}) {
    check_slices(Matrix(4 * kRows, kColumns, DType::kBFloat16, storage, read));
  }
}

TEST_P(QuantizedGemm, ResultDoesNotDependOnTheBatch) {
  for (const LevelType type : kLevelTypes) {
    QuantizedSample sample = sample_of(type, 50, 400);
    sample.shuffle_columns();
    const Matrix matrix = pack(sample);
    const std::vector<float> x = random_values(std::int64_t{203} * sample.columns);
    const std::vector<float> together = multiply(matrix, x);
    for (const auto& [first, count] : {std::pair{0, 1}, {202, 1}, {99, 2}, {5, 7}, {100, 13}}) {
      EXPECT_TRUE(multiply(matrix, rows_of(x, 203, first, count)) == rows_of(together, 203, first, count)) << first;
    }
  }
}

TEST_P(QuantizedGemm, RowsOfTheIdentityGiveEveryWeightExactly) {
  constexpr int kSize = 96;
  std::vector<float> identity(kSize * kSize);
  for (int i = 0; i < kSize; ++i) identity[(i * kSize) + i] = 1;
  for (const LevelType type : kLevelTypes) {
    QuantizedSample sample = sample_of(type, kSize, kSize);
    sample.stored.scales[0] = 0x1p-140F;
    sample.stored.scales[1] = std::numeric_limits<float>::max() / 512;
    const std::vector<float> weights = sample.weights();
    const std::vector<float> y = multiply(pack(sample), identity);
    for (int i = 0; i < kSize * kSize; ++i) ASSERT_EQ(y[i], weights[(i % kSize * kSize) + (i / kSize)]) << i;
  }
}

TEST_P(QuantizedGemm, Int4HasThePrecisionOfFloat32AtAnyMagnitude) {
  const QuantizedSample sample = quantized_sample({.group_size = 128}, 64, 1024, DType::kBFloat16);
  const Matrix matrix = pack(sample);
  const std::vector<float> weights = sample.weights();
  for (const float magnitude : {0x1p-120F, 1.0F, 0x1p100F}) {
    for (const float outlier : {1.0F, 1000.0F}) {
      std::vector<float> x = random_values(sample.columns);
      for (std::size_t c = 0; c < x.size(); ++c) x[c] *= magnitude * (c % 97 == 0 ? outlier : 1);
      const std::vector<float> y = multiply(matrix, x);
      double error = 0;
      double size = 0;
      for (std::size_t r = 0; r < y.size(); ++r) {
        const double sum =
            std::inner_product(x.begin(), x.end(), &weights[r * x.size()], 0.0, std::plus{}, std::multiplies<double>{});
        error = std::hypot(error, y[r] - sum);
        size = std::hypot(size, sum);
      }
      EXPECT_LT(error, 8 * std::numeric_limits<float>::epsilon() * size) << magnitude << ", " << outlier;
    }
  }
}

TEST_P(QuantizedGemm, Int4SumsOfTheLargestDigitsDoNotOverflow) {
  QuantizedSample sample = quantized_sample({.has_zero_points = true}, 1, 256, DType::kBFloat16);
  sample.stored = {.levels = std::vector<std::uint8_t>(256, 15), .scales = {1}, .zero_points = {0}};
  // The two lower digits of the first are -128, and those of the second 127. The third rounds up to 2^22.
  for (const float input : {0x3F7F80p0F, 0x3F7F7Fp0F, 0x3FFFFF.Cp0F, -0x3FFFFF.Cp0F}) {
    EXPECT_FLOAT_EQ(multiply(pack(sample), std::vector<float>(256, input))[0], 15 * 256 * input);
  }
}

TEST_P(QuantizedGemm, AnOverflowedInputSpoilsOnlyItsOwnToken) {
  for (const LevelType type : kLevelTypes) {
    const Matrix matrix = pack(sample_of(type, 40, 200));
    std::vector<float> x = random_values(600);
    x[7] = std::numeric_limits<float>::infinity();
    x[599] = std::numeric_limits<float>::quiet_NaN();
    const std::vector<float> y = multiply(matrix, x);
    for (std::size_t i = 0; i < y.size(); ++i) ASSERT_EQ(std::isfinite(y[i]), i / 40 == 1) << i;
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, QuantizedGemm, all_instruction_sets(), instruction_set_label);

TEST(QuantizedMatrix, ScalesTake16BitsWhereThatHoldsThem) {
  const auto bits = [](const QuantizedKind& kind, DType dtype) {
    return 8.0 * static_cast<double>(pack(quantized_sample(kind, 64, 1024, dtype)).bytes()) / (64 * 1024);
  };
  EXPECT_NEAR(bits({.group_size = 128}, DType::kBFloat16), 4.125, 0.01);
  EXPECT_NEAR(bits({.group_size = 32, .has_zero_points = true}, DType::kFloat16), 4.75, 0.01);
  EXPECT_NEAR(bits({.group_size = 128, .has_wide_scales = true}, DType::kFloat16), 4.25, 0.01);
}

TEST(QuantizedMatrix, TheEstimateOfItsSizeIsExact) {
  for (const LevelType type : kLevelTypes) {
    for (QuantizedKind kind : every_kind(type)) {
      kind.has_wide_scales = type == LevelType::kFp8 && kind.group_size != 0;
      QuantizedSample sample = quantized_sample(kind, 70, 300, DType::kBFloat16);
      sample.shuffle_columns();
      EXPECT_EQ(cpu::packed_bytes(70, 300, 70 * 300, DType::kBFloat16, Format::kAuto, sample.quantization),
                pack(sample).bytes())
          << sample.name;
    }
  }
}

TEST(QuantizedMatrix, PrunedInt8WithRowScalesTakesTheBitmap) {
  const QuantizedSample sample = quantized_sample({.type = LevelType::kInt8}, 40, 200, DType::kBFloat16, uniform(0.5));
  EXPECT_EQ(pack(sample).view().codec, named("bitmap8"));
  EXPECT_EQ(pack(sample, Format::kThreeLayer).view().codec, named("bitmap8"));
  EXPECT_EQ(pack(sample, Format::kDense).view().codec, named("dense8"));
}

TEST(QuantizedMatrix, RoundsAtLoadWithTheSharedQuantizerAcrossSlices) {
  constexpr int kRows = 4400;
  constexpr int kColumns = 1001;
  std::vector<Half> weights(kRows * kColumns);
  for (std::size_t i = 0; i < weights.size(); ++i)
    weights[i] = to_half(static_cast<float>(i * i % 1009) - 504, DType::kBFloat16);
  for (const Values values : {Values::kInt4, Values::kFp8}) {
    const Matrix matrix(
        kRows, kColumns, DType::kBFloat16, {Format::kAuto, values},
        [&](std::int64_t row, std::span<Half> out) { std::copy_n(&weights[row * kColumns], out.size(), out.begin()); });
    const format::Quantization rounding = *format::rounding_of(values, kColumns);
    EXPECT_EQ(name_of(matrix.view().codec), name_of(values));
    expect_rows(matrix, dequantize(rounding, quantize(rounding, weights, kColumns, DType::kBFloat16), kColumns));
  }
}

}  // namespace
}  // namespace halfweight::test
