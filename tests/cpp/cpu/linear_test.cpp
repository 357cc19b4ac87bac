// Packing and the GEMM, against float64.
#include <cmath>
#include <map>
#include <random>

#include "backend/cpu/matrix.h"
#include "base/text.h"
#include "cpu/gemm.h"
#include "support/codecs.h"
#include "support/masks.h"

namespace halfweight::test {
namespace {

using cpu::Matrix;

constexpr std::array kTypes = {DType::kBFloat16, DType::kFloat16};
constexpr std::array kFormats = {Format::kBitmap, Format::kDense, Format::kThreeLayer};

Storage int8(Format format) { return {format, Values::kInt8}; }

struct Sample {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  DType dtype = DType::kBFloat16;
  std::vector<float> weights;

  [[nodiscard]] Matrix pack(Storage storage) const {
    return {rows, columns, dtype, storage, [&](std::int64_t first_row, std::span<Half> out) {
              std::ranges::transform(std::span(weights).subspan(first_row * columns, out.size()), out.begin(),
                                     [&](float weight) { return to_half(weight, dtype); });
            }};
  }

  /// The sample with the weights that a GEMM must use in that storage.
  [[nodiscard]] Sample held_in(Storage storage) const {
    if (storage.values() == Values::kExact) return *this;
    std::vector<Half> halves(weights.size());
    std::ranges::transform(weights, halves.begin(), [&](float weight) { return to_half(weight, dtype); });
    return {rows, columns, dtype, quantized(halves, columns, dtype)};
  }
};

Sample random_sample(std::int64_t rows, std::int64_t columns, DType dtype, const Density& density = uniform(0.5)) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  Sample sample{rows, columns, dtype, std::vector<float>(rows * columns)};
  for (std::int64_t i = 0; i < rows * columns; ++i) {
    if (!std::bernoulli_distribution(density(i / columns, i % columns))(random)) continue;
    sample.weights[i] = to_float(to_half(normal(random), dtype), dtype);
  }
  return sample;
}

class CpuGemm : public GemmTest {
 protected:
  static void check(const Sample& given, std::initializer_list<std::int64_t> batches) {
    std::vector<Storage> storages(kFormats.begin(), kFormats.end());
    storages.insert(storages.end(), {int8(Format::kBitmap), int8(Format::kDense)});
    for (const Storage storage : storages) {
      const Matrix matrix = given.pack(storage);
      const Sample sample = given.held_in(storage);
      SCOPED_TRACE(text(sample.rows, " x ", sample.columns, " ", name_of(matrix.view().codec)));
      expect_weights(matrix, sample.weights, batches);
    }
  }
};

TEST_P(CpuGemm, EveryKindOfMask) {
  for (const auto& [name, density] : every_mask()) {
    SCOPED_TRACE(name);
    for (const DType dtype : kTypes) check(random_sample(100, 300, dtype, density), {1, 14});
  }
}

TEST_P(CpuGemm, OddShapes) {
  for (const std::int64_t rows : {1, 31, 32, 33, 577}) {
    for (const std::int64_t columns : {1, 7, 127, 128, 129, 515}) {
      check(random_sample(rows, columns, kTypes[columns % 2]), {1, 5});
    }
  }
}

TEST_P(CpuGemm, EveryTileHeight) {
  for (const DType dtype : kTypes) {
    check(random_sample(70, 140, dtype), {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 25, 192, 193, 400});
  }
}

TEST_P(CpuGemm, InputsLargerThanTheCache) { check(random_sample(2600, 350, DType::kBFloat16), {190}); }

TEST_P(CpuGemm, Outliers) {
  for (const DType dtype : kTypes) {
    Sample sample = random_sample(65, 200, dtype);
    for (std::size_t i = 0; i < sample.weights.size(); i += 97) sample.weights[i] *= 1024;
    check(sample, {1, 14});
  }
}

TEST_P(CpuGemm, EveryFiniteValueIsExact) {
  // Multiplying by rows of the identity returns the weights: subnormals and the largest values among them.
  constexpr std::int64_t kColumns = 16;
  for (const DType dtype : kTypes) {
    Sample sample{.columns = kColumns, .dtype = dtype};
    for (std::uint32_t bits = 0; bits <= 0xFFFF; ++bits) {
      const float value = to_float(static_cast<Half>(bits), dtype);
      sample.weights.push_back(std::isfinite(value) ? value : 0);
      if (bits % 3 == 0) sample.weights.push_back(-0.0F);
    }
    sample.rows = ceil_div(std::ssize(sample.weights), kColumns);
    sample.weights.resize(sample.rows * kColumns);
    std::vector<float> identity(kColumns * kColumns);
    std::vector<float> transposed(sample.weights.size());
    for (std::int64_t c = 0; c < kColumns; ++c) {
      identity[(c * kColumns) + c] = 1;
      for (std::int64_t r = 0; r < sample.rows; ++r)
        transposed[(c * sample.rows) + r] = sample.weights[(r * kColumns) + c];
    }
    for (const Format format : kFormats) {
      const Matrix matrix = sample.pack(format);
      expect_rows(matrix, sample.weights);
      EXPECT_TRUE(multiply(matrix, identity) == transposed);
    }
  }
}

TEST_P(CpuGemm, TwelveBitsGiveTheResultsOfSixteen) {
  // Each panel has its own window, down to the subnormals; the last one is padded.
  Sample sample = random_sample(109, 300, DType::kBFloat16, uniform(1));
  constexpr std::array kScales = {1.0F, 0x1p100F, 0x1p-128F, 0x1p-7F};
  for (std::int64_t i = 0; i < std::ssize(sample.weights); ++i) {
    const float scaled = sample.weights[i] * kScales[i / sample.columns / cpu::kPanelRows];
    sample.weights[i] = to_float(to_half(scaled == 0 ? 1 : scaled, sample.dtype), sample.dtype);
  }
  // Escapes at both ends of a panel and of a block, side by side, and twice in a column.
  for (const std::int64_t at : {0, 1, 127, 128, 299, 599, (108 * 300) + 299}) sample.weights[at] = -0x1p40F;
  std::fill_n(sample.weights.begin() + (40 * sample.columns) + 7, 3, 0.0F);

  const Matrix matrix = sample.pack(Format::kAuto);
  ASSERT_EQ(matrix.view().codec, named("dense12"));
  expect_rows(matrix, sample.weights);
  const Matrix bitmap = sample.pack(Format::kBitmap);
  for (const std::int64_t tokens : {1, 2, 3, 4, 5, 8, 14}) {
    const std::vector<float> x = random_values(tokens * sample.columns);
    EXPECT_TRUE(multiply(matrix, x) == multiply(bitmap, x)) << tokens << " tokens";
  }
}

TEST_P(CpuGemm, TwelveBitsTellZerosFromTheValuesBesideTheirCode) {
  // The first two panels have zeros, and the third has none.
  Sample sample = random_sample(90, 999, DType::kBFloat16,
                                [](std::int64_t row, std::int64_t /*column*/) { return row < 64 ? 0.8 : 1; });
  // Each power of two, so also the one whose code a zero takes, in columns that escape and in some that do not.
  for (std::int64_t row = 0; row < sample.rows; row += cpu::kPanelRows) {
    for (int i = 0; i < 60; ++i)
      sample.weights[(row * sample.columns) + i] = std::ldexp(i % 2 == 0 ? 1.0F : -1.0F, -i / 2);
    if (row < 64) sample.weights[(row * sample.columns) + 70] = -0.0F;
  }
  const Matrix matrix = sample.pack(Format::kAuto);
  ASSERT_EQ(matrix.view().codec, named("dense12"));
  expect_rows(matrix, sample.weights);
  const Matrix plain = sample.pack(Format::kDense);
  for (const std::int64_t tokens : {1, 3, 14}) {
    const std::vector<float> x = random_values(tokens * sample.columns);
    EXPECT_TRUE(multiply(matrix, x) == multiply(plain, x)) << tokens << " tokens";
  }
}

TEST_P(CpuGemm, BiasAndAdding) {
  const Matrix matrix = random_sample(45, 50, DType::kBFloat16).pack(Format::kAuto);
  const std::vector<float> x = random_values(350);
  const std::vector<float> bias = random_values(45);
  const std::vector<float> plain = multiply(matrix, x);
  const std::vector<float> added = multiply(matrix, x, bias, cpu::Write::kAdd);
  for (std::size_t i = 0; i < plain.size(); ++i) ASSERT_EQ(added[i], 1 + (plain[i] + bias[i % 45])) << i;
}

TEST_P(CpuGemm, ResultDependsOnNeitherBatchNorLayout) {
  const Sample sample = random_sample(50, 300, DType::kFloat16);
  const std::vector<float> x = random_values(20 * sample.columns);
  const std::vector<float> alone = multiply(sample.pack(Format::kBitmap), std::span(x).first(sample.columns));
  for (const Format format : kFormats) {
    EXPECT_TRUE(std::ranges::equal(alone, std::span(multiply(sample.pack(format), x).data(), alone.size())));
  }
  EXPECT_TRUE(multiply(sample.pack(int8(Format::kBitmap)), x) == multiply(sample.pack(int8(Format::kDense)), x));
}

INSTANTIATE_TEST_SUITE_P(Cpu, CpuGemm, all_instruction_sets(), instruction_set_label);

TEST(CpuMatrix, AutoFollowsTheWholeMatrixWhenSampledRowsMislead) {
  // The estimate reads every fourth row.
  const auto every_fourth = [](double sampled) {
    return [sampled](std::int64_t row, std::int64_t /*column*/) { return row % 4 == 0 ? sampled : 1.3 - sampled; };
  };
  for (const auto& [sampled, layout] : {std::pair{1.0, named("bitmap16")}, {0.3, named("dense12")}}) {
    const Sample sample = random_sample(64, 200, DType::kBFloat16, every_fourth(sampled));
    const Matrix matrix = sample.pack(Format::kAuto);
    EXPECT_EQ(matrix.view().codec, layout);
    expect_rows(matrix, sample.weights);
  }
}

TEST(CpuMatrix, ThreeLayerHoldsTilesOfEveryPrunedMask) {
  const std::map<std::string, format::Codec> special{
      {"0%", named("dense16")}, {"100%", named("two-four")}, {"2:4", named("two-four")}};
  for (const auto& [name, density] : every_mask()) {
    const Matrix matrix = random_sample(128, 256, DType::kFloat16, density).pack(Format::kThreeLayer);
    EXPECT_EQ(matrix.view().codec, special.contains(name) ? special.at(name) : named("three-layer")) << name;
  }
  const Matrix half = random_sample(256, 512, DType::kFloat16).pack(Format::kThreeLayer);
  EXPECT_NEAR(8.0 * static_cast<double>(half.bytes()) / (256 * 512), 10, 0.1);
}

TEST(CpuMatrix, TwelveBitsAreTakenOnlyWhereTheyPay) {
  Sample sample = random_sample(40, 1000, DType::kBFloat16, uniform(1));
  EXPECT_NEAR(8.0 * static_cast<double>(sample.pack(Format::kAuto).bytes()) / (64 * 1000), 12, 0.1);
  for (std::size_t i = 0; i < sample.weights.size(); i += 3) sample.weights[i] *= 0x1p30F;
  const Matrix spread = sample.pack(Format::kAuto);
  EXPECT_EQ(spread.view().codec, named("dense16"));
  expect_rows(spread, sample.weights);
  EXPECT_EQ(random_sample(40, 1000, DType::kFloat16, uniform(1)).pack(Format::kAuto).view().codec, named("dense16"));
}

TEST(CpuMatrix, ZerosNeverMakeAMatrixLarger) {
  for (const DType dtype : kTypes) {
    for (const Storage storage : {Storage(Format::kAuto), int8(Format::kAuto)}) {
      const Sample whole = random_sample(96, 1024, dtype, uniform(1));
      Sample sample = whole;
      std::int64_t before = whole.pack(storage).bytes();
      for (const int percent : {1, 2, 5, 10, 20, 25, 30, 32, 35, 50, 90}) {
        for (std::size_t i = 0; i < whole.weights.size(); ++i) {
          if (std::cmp_less(i * 37 % 101, percent)) sample.weights[i] = 0;
        }
        const std::int64_t bytes = sample.pack(storage).bytes();
        EXPECT_LE(bytes, std::exchange(before, bytes)) << percent << "%";
      }
    }
  }
}

TEST(CpuMatrix, PacksAcrossSlices) {
  const Sample sample = random_sample(4400, 1001, DType::kBFloat16, uniform(0.1));
  for (const Format format : kFormats) expect_rows(sample.pack(format), sample.weights);
  expect_rows(sample.pack(int8(Format::kAuto)), sample.held_in(int8(Format::kAuto)).weights);
}

TEST(CpuMatrix, HalfSparseTakesNineBitsAWeightOrFiveInInt8) {
  const auto bits = [](Storage storage) {
    return 8.0 * cpu::packed_bytes(2048, 2048, 2048 * 1024, DType::kBFloat16, storage) / (2048 * 2048);
  };
  EXPECT_NEAR(bits(Format::kAuto), 9, 0.01);
  EXPECT_NEAR(bits(Format::kDense), 16, 0.01);
  EXPECT_NEAR(bits(int8(Format::kAuto)), 5, 0.02);
  EXPECT_NEAR(bits(int8(Format::kDense)), 8, 0.02);
}

}  // namespace
}  // namespace halfweight::test
