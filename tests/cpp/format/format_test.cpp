#include <gtest/gtest.h>

#include "format/reference.h"
#include "format/samples.h"
#include "format/survey.h"

namespace halfweight::test {
namespace {

class RoundTrip : public testing::TestWithParam<Coding> {
 protected:
  static format::Packing check(const Sample& sample) {
    const format::HostMatrix packed = format::pack(sample.weights, sample.columns, GetParam().codec, GetParam().dtype);
    EXPECT_TRUE(format::unpack(packed) == sample.unpacked(GetParam())) << sample.name;
    EXPECT_TRUE(packed.packing.largest_tile <= format::kMaxTileBytes || packed.packing.codec == named("three-layer"))
        << sample.name;
    return packed.packing;
  }
};

TEST_P(RoundTrip, EveryMaskAndShape) {
  for (const Sample& sample : ordinary_samples(GetParam().dtype)) {
    if (GetParam().codec.mask == format::Mask::kTwoFour) {
      EXPECT_EQ(check(suited_to(GetParam().codec, sample)).codec, GetParam().codec) << sample.name;
    } else {
      check(sample);
    }
  }
}

TEST_P(RoundTrip, ExtremeValues) {
  const std::vector<Sample> samples = extreme_samples(GetParam());
  const format::Packing scattered = check(samples.front());
  // These samples are not 2:4.
  const format::Codec asked = GetParam().codec;
  const format::Codec kept = is_grouped(asked) ? format::Codec{.values = asked.values} : asked;
  EXPECT_EQ(scattered.codec, has_slots(asked) ? named("three-layer") : kept);
  EXPECT_EQ(scattered.outliers > 0, is_12_bit(GetParam().codec) || has_slots(GetParam().codec));
  EXPECT_FALSE(is_12_bit(check(samples.back()).codec));
}

TEST_P(RoundTrip, RandomShapesAndDensities) {
  std::mt19937 random(7);
  for (unsigned seed = 0; seed < 40; ++seed) {
    const auto rows = static_cast<int>(1 + (random() % 140));
    const auto columns = static_cast<int>(1 + (random() % 300));
    check(random_sample(rows, columns, GetParam().dtype, uniform(static_cast<double>(random() % 11) / 10), seed));
  }
}

INSTANTIATE_TEST_SUITE_P(Codecs, RoundTrip, testing::ValuesIn(every_coding()),
                         [](auto info) { return label(info.param); });

TEST(RowScale, MovesAnySixteenBinadesIntoTheWindow) {
  for (int lowest = 1; lowest + format::kWindowBinades < 254; ++lowest) {
    std::vector<Half> row(format::kWindowBinades);
    for (int i = 0; i < format::kWindowBinades; ++i) row[i] = static_cast<Half>(((lowest + i) << 7U) | 0x55U);
    const format::HostMatrix packed = format::pack(row, format::kWindowBinades, named("bitmap12"));
    EXPECT_EQ(packed.packing.outliers, 0) << lowest;
    EXPECT_EQ(format::unpack(packed), row) << lowest;
  }
}

TEST(RowScale, LeavesAnOutlierOutsideRatherThanTheRest) {
  std::vector<Half> row(100, to_half(0.01F, DType::kBFloat16));
  row[3] = to_half(1e6F, DType::kBFloat16);
  EXPECT_EQ(format::summarize_rows(row, 100).front().outside, 1);
}

TEST(Quantizer, TakesTheNearestLevelAndKeepsZerosAndTheLargest) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const int largest_finite = dtype == DType::kBFloat16 ? 0x7F7F : 0x7BFF;
    for (const int largest : {1, 2, 0x7F, 0x400, 0x2E66, 0x3C01, largest_finite}) {
      const float scale = format::int8_scale(largest, dtype);
      const double step = double{to_float(largest, dtype)} / format::kLargestLevel;
      for (int bits = 0; bits <= largest; ++bits) {
        for (const int signed_bits : {bits, bits + 0x8000}) {
          const auto weight = static_cast<Half>(signed_bits);
          const float rounded = format::dequantize(format::quantize(weight, dtype, scale), scale);
          ASSERT_NEAR(rounded, to_float(weight, dtype), bits == 0 ? 0 : 0.501 * step) << weight << " of " << largest;
        }
      }
      EXPECT_EQ(format::quantize(largest + 0x8000, dtype, scale), -format::kLargestLevel);
      EXPECT_EQ(to_half(format::dequantize(format::kLargestLevel, scale), dtype), largest);
    }
    EXPECT_EQ(format::quantize(0, dtype, format::int8_scale(0, dtype)), 0);
  }
}

/// Gaussian weights that keep every `stride`th one, or none of the first `empty_rows` rows.
format::Survey survey_of(int stride, DType dtype, Storage storage, int empty_rows = 0) {
  constexpr int kRows = 256;
  constexpr int kColumns = 1024;
  std::mt19937 random(5);
  std::normal_distribution<float> normal(0, 0.02F);
  std::vector<Half> weights(std::size_t{kRows} * kColumns);
  for (int i = empty_rows * kColumns; i < kRows * kColumns; i += stride) weights[i] = to_half(normal(random), dtype);
  return format::survey(weights, kRows, kColumns, dtype, storage);
}

TEST(Choice, FollowsSparsityAndType) {
  EXPECT_EQ(survey_of(2, DType::kBFloat16, Format::kAuto).codec, "bitmap12");
  EXPECT_EQ(survey_of(2, DType::kFloat16, Format::kAuto).codec, "two-four");
  EXPECT_EQ(survey_of(1, DType::kBFloat16, Format::kAuto).codec, "dense12");
  EXPECT_EQ(survey_of(1, DType::kFloat16, Format::kAuto).codec, "dense16");
}

TEST(Choice, ObeysTheFormat) {
  EXPECT_EQ(survey_of(1, DType::kBFloat16, Format::kBitmap).codec, "bitmap12");
  EXPECT_EQ(survey_of(2, DType::kBFloat16, Format::kDense).codec, "dense16");
}

TEST(Choice, Int8TakesFiveOrEightBits) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const format::Survey pruned = survey_of(2, dtype, {Format::kAuto, Values::kInt8});
    EXPECT_EQ(pruned.codec, "bitmap8");
    EXPECT_NEAR(8.0 * static_cast<double>(pruned.bytes) / (256 * 1024), 5.1, 0.03);
    const format::Survey unpruned = survey_of(1, dtype, {Format::kAuto, Values::kInt8});
    EXPECT_EQ(unpruned.codec, "dense8");
    EXPECT_NEAR(8.0 * static_cast<double>(unpruned.bytes) / (256 * 1024), 8.07, 0.01);
    EXPECT_EQ(survey_of(1, dtype, {Format::kBitmap, Values::kInt8}).codec, "bitmap8");
    EXPECT_EQ(survey_of(2, dtype, {Format::kDense, Values::kInt8}).codec, "dense8");
  }
}

TEST(Choice, Int4TakesThreeBitsIfItIsTwoFour) {
  const format::Survey pruned = survey_of(2, DType::kBFloat16, {Format::kAuto, Values::kInt4});
  EXPECT_EQ(pruned.codec, "two-four-int4");
  EXPECT_NEAR(8.0 * static_cast<double>(pruned.bytes) / (256 * 1024), 3.16, 0.01);
  EXPECT_EQ(survey_of(2, DType::kBFloat16, {Format::kDense, Values::kInt4}).codec, "int4");
  EXPECT_EQ(survey_of(1, DType::kBFloat16, {Format::kAuto, Values::kInt4}).codec, "int4");
  EXPECT_EQ(survey_of(2, DType::kBFloat16, {Format::kAuto, Values::kFp8}).codec, "fp8");
}

TEST(Choice, EmptyRowsCostNoOutliers) {
  const format::Survey survey = survey_of(1, DType::kBFloat16, Format::kAuto, 4);
  EXPECT_EQ(survey.codec, "dense12");
  EXPECT_LT(survey.outliers, 100);
}

TEST(Size, ZerosNeverMakeAMatrixLarger) {
  constexpr int kRows = 128;
  constexpr int kColumns = 1024;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    std::mt19937 random(5);
    std::normal_distribution<float> normal(0, 0.02F);
    std::vector<Half> weights(std::size_t{kRows} * kColumns);
    // So many weights lie outside the 12-bit window that a bitmap would decode faster in 16 bits.
    for (Half& weight : weights) weight = to_half(normal(random) * (random() % 400 == 0 ? 1e-7F : 1), dtype);
    const std::int64_t unpruned = format::survey(weights, kRows, kColumns, dtype, Format::kAuto).bytes;
    for (const int percent : {1, 5, 10, 15, 20, 30, 50, 90}) {
      for (std::size_t i = 0; i < weights.size(); ++i) {
        if (std::cmp_less(i * 37 % 100, percent)) weights[i] = 0;
      }
      EXPECT_LE(format::survey(weights, kRows, kColumns, dtype, Format::kAuto).bytes, unpruned) << percent << "%";
    }
  }
}

TEST(Dense12, TellsAZeroFromTheWeightWithItsCode) {
  // Sixteen binades fix the row's scale at 1.
  std::vector<Half> row(128, 0x3F80);
  row[1] = row[70] = format::kZeroCode;
  for (const int zero : {2, 71}) {
    row[zero] = 0;
    const format::HostMatrix packed = format::pack(row, 128, named("dense12"));
    EXPECT_EQ(packed.packing.outliers, 2);
    EXPECT_EQ(format::unpack(packed), row);
  }
}

TEST(Size, HalfSparseTakesAboutSevenBits) {
  const format::Survey survey = survey_of(2, DType::kBFloat16, Format::kAuto);
  EXPECT_EQ(survey.nonzeros, 256 * 512);
  EXPECT_NEAR(8.0 * static_cast<double>(survey.bytes) / (256 * 1024), 7.16, 0.03);
}

}  // namespace
}  // namespace halfweight::test
