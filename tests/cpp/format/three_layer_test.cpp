#include <gtest/gtest.h>

#include "format/reading.h"
#include "format/reference.h"
#include "format/samples.h"
#include "format/survey.h"

namespace halfweight::test {
namespace {

using format::Codec;

format::Survey survey_of(const Density& density, Format format = Format::kThreeLayer, DType dtype = DType::kFloat16,
                         int columns = 512) {
  const Sample sample = random_sample(128, columns, dtype, density);
  return format::survey(sample.weights, sample.rows, sample.columns, dtype, format);
}

double two_four(int row, int column) { return (row + column) % 4 < 2 ? 1 : 0; }

TEST(ThreeLayer, AnIndependentMaskLeavesFewResidualsAndDummies) {
  const Sample sample = random_sample(1024, 1024, DType::kBFloat16, uniform(0.5));
  const format::Survey survey = format::survey(sample.weights, 1024, 1024, DType::kBFloat16, Format::kThreeLayer);
  const auto share = [&](std::int64_t count) {
    return static_cast<double>(count) / static_cast<double>(survey.nonzeros);
  };
  EXPECT_EQ(survey.codec, "three-layer");
  EXPECT_NEAR(share(survey.moves + survey.residuals), 3.0 / 16, 0.002);  // The mean surplus of a group is 3/8.
  EXPECT_LT(share(survey.residuals), 0.01);
  EXPECT_LT(share(survey.dummies), 0.015);
  EXPECT_LT(8.0 * static_cast<double>(survey.bytes) / (1024 * 1024), 10);
}

/// What the kernel relies on, and a round trip does not show.
void expect_well_formed(const std::uint8_t* tile, int strip) {
  for (int entry = 0; entry < format::kLanes * format::kWords; ++entry) {
    const auto metadata = format::read<std::uint32_t>(tile, format::metadata_at(strip, entry % 2, entry / 2));
    for (int bit = 0; bit < 32; bit += 4) {
      ASSERT_LT((metadata >> bit) % 4, (metadata >> (bit + 2)) % 4);
      ASSERT_LT((format::complement(metadata) >> bit) % 4, (format::complement(metadata) >> (bit + 2)) % 4);
    }
  }
  const format::StripHeader header = format::header_of(tile, strip);
  ASSERT_EQ(header.origin % sizeof(format::MoveRun), 0);
  ASSERT_EQ(header.residuals[0] % sizeof(format::MoveRun), 0);
  for (int word = 0; word < format::kWords; ++word) {
    format::for_each_residual(tile, header, word, [&](const format::Residual& residual) {
      EXPECT_EQ(format::slot_word(residual.place), word);
    });
  }
}

TEST(ThreeLayer, TilesAreAsTheKernelExpects) {
  for (const Sample& sample : ordinary_samples(DType::kFloat16)) {
    SCOPED_TRACE(sample.name);
    const format::HostMatrix matrix = format::pack(sample.weights, sample.columns, Codec::kThreeLayer);
    for (const std::size_t start : std::span(matrix.packing.starts).first(matrix.packing.starts.size() - 1)) {
      for (int strip = 0; strip < format::kStrips; ++strip) {
        expect_well_formed(&matrix.tiles[start * format::kTileAlignment], strip);
      }
    }
  }
}

TEST(ThreeLayer, ATwoFourMatrixHasOnlyTheFirstLayer) {
  for (const int columns : {512, 509, 510, 511}) {
    const format::Survey survey = survey_of(two_four, Format::kThreeLayer, DType::kBFloat16, columns);
    EXPECT_EQ(survey.codec, "two-four");
    EXPECT_EQ(survey.moves + survey.dummies + survey.residuals, 0);
    EXPECT_EQ(survey.bytes, (8 * format::kRunsAt) + (9 * 4));
  }
  const auto one_surplus = [](int row, int column) { return row == 77 && column >= 508 ? 1 : two_four(row, column); };
  const format::Survey survey = survey_of(one_surplus, Format::kThreeLayer, DType::kBFloat16, 511);
  EXPECT_EQ(survey.codec, "three-layer");
  EXPECT_EQ(survey.moves + survey.residuals, 1);
}

TEST(ThreeLayer, AutoTakesItForTwoFourInFloat16) {
  EXPECT_EQ(survey_of(two_four, Format::kAuto).codec, "two-four");
  EXPECT_TRUE(survey_of(two_four, Format::kAuto, DType::kBFloat16).codec.starts_with("bitmap"));
  EXPECT_EQ(survey_of(two_four, Format::kBitmap).codec, "bitmap16");
  EXPECT_EQ(survey_of(uniform(0.5), Format::kAuto).codec, "bitmap16");
}

TEST(ThreeLayer, AMatrixThatDoesNotSuitItTakesTheAutomaticCodec) {
  EXPECT_EQ(survey_of(uniform(0.7)).codec, "three-layer");
  EXPECT_EQ(survey_of(uniform(1)).codec, "dense16");
  EXPECT_EQ(survey_of(uniform(1), Format::kThreeLayer, DType::kFloat16, 32).codec, "dense16");
  EXPECT_EQ(survey_of([](int row, int column) { return row < 64 && column < 128 ? 1 : 0.4; }).codec, "bitmap16");
}

}  // namespace
}  // namespace halfweight::test
