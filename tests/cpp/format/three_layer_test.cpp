#include <gmock/gmock.h>

#include "format/reading.h"
#include "format/reference.h"
#include "format/samples.h"
#include "format/survey.h"

namespace halfweight::test {
namespace {

using testing::FieldsAre;

format::Survey survey_of(const Density& density, Format format = Format::kThreeLayer, DType dtype = DType::kFloat16,
                         int columns = 512) {
  const Sample sample = random_sample(128, columns, dtype, density);
  return format::survey(sample.weights, sample.rows, sample.columns, dtype, format);
}

double two_four(int row, int column) { return (row + column) % 4 < 2 ? 1 : 0; }

TEST(ThreeLayer, AnIndependentMaskLeavesFewOutliersAndDummies) {
  const Sample sample = random_sample(1024, 1024, DType::kBFloat16, uniform(0.5));
  const format::Survey survey = format::survey(sample.weights, 1024, 1024, DType::kBFloat16, Format::kThreeLayer);
  const auto share = [&](std::int64_t count) {
    return static_cast<double>(count) / static_cast<double>(survey.nonzeros);
  };
  EXPECT_EQ(survey.codec, "three-layer");
  EXPECT_NEAR(share(survey.moves + survey.outliers), 3.0 / 16, 0.002);  // The mean surplus of a group is 3/8.
  EXPECT_LT(share(survey.outliers), 0.01);
  EXPECT_LT(share(survey.dummies), 0.015);
  EXPECT_LT(8.0 * static_cast<double>(survey.bytes) / (1024 * 1024), 10);
}

TEST(ThreeLayer, TheWorkedExampleOfTheDocs) {
  const std::array<std::string_view, 6> groups{"a.bc", "....", "defg", ".h..", "i..j", "klm."};
  std::vector<Half> weights(std::size_t{format::kStepSize} * format::kTileColumns);
  for (std::size_t i = 0; i < weights.size(); i += 2) weights[i] = 'z';
  for (int i = 0; i < std::ssize(groups); ++i) {
    const int at = (format::slot_row(0, 2 * i) * format::kTileColumns) + format::group_column(0, 2 * i);
    std::ranges::transform(groups[i], &weights[at], [](char letter) { return letter == '.' ? 0 : letter; });
  }
  const format::HostMatrix matrix = format::pack(weights, format::kTileColumns, named("three-layer"));
  const std::uint8_t* tile = matrix.tiles.data();

  std::string slots;
  std::string positions;
  for (int place = 0; place < 2 * std::ssize(groups); ++place) {
    slots += format::read<char>(tile, format::operand_at(0) + format::slot_offset(0, place));
    const auto metadata =
        format::read<std::uint32_t>(tile, format::metadata_at(0, 0, format::slot_metadata_lane(0, place)));
    positions += std::to_string((metadata >> format::slot_metadata_bit(0, place)) % 4);
  }
  EXPECT_EQ(slots, "acfmdehbijkl");
  EXPECT_EQ(positions, "030101120301");
  EXPECT_THAT(format::read<format::MoveStart>(tile, format::kMoveStartsAt), FieldsAre(0, 1));
  EXPECT_THAT(format::read<format::MoveRun>(tile, format::kRunsAt), FieldsAre(0x21F1, 0xB301));
  EXPECT_THAT(format::read<format::Outlier>(tile, format::header_of(tile, 0).outliers[0]), FieldsAre('g', 0, 5));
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
  ASSERT_EQ(header.outliers[0] % sizeof(format::MoveRun), 0);
  for (int word = 0; word < format::kWords; ++word) {
    format::for_each_outlier(
        tile, header, word, [&](const format::Outlier& outlier) { EXPECT_EQ(format::slot_word(outlier.place), word); });
  }
}

TEST(ThreeLayer, TilesAreAsTheKernelExpects) {
  for (const Sample& sample : ordinary_samples(DType::kFloat16)) {
    SCOPED_TRACE(sample.name);
    const format::HostMatrix matrix = format::pack(sample.weights, sample.columns, named("three-layer"));
    for (const std::size_t start : std::span(matrix.packing.starts).first(matrix.packing.starts.size() - 1)) {
      for (int strip = 0; strip < format::kStrips; ++strip) {
        expect_well_formed(&matrix.tiles[start * format::kTileAlignment], strip);
      }
    }
  }
}

TEST(ThreeLayer, SamplesForTheKernelReachItsLimits) {
  int most_runs = 0;
  int largest_tile = 0;
  for (const auto& [name, density] : every_mask()) {
    const Sample sample = suited_to(named("three-layer"), random_sample(64, 128, DType::kFloat16, density));
    const format::HostMatrix matrix = format::pack(sample.weights, sample.columns, named("three-layer"));
    const format::StripHeader header = format::header_of(matrix.tiles.data(), 0);
    most_runs = std::max(most_runs, (header.outliers[0] - header.origin) / int{sizeof(format::MoveRun)});
    largest_tile = std::max(largest_tile, matrix.packing.largest_tile);
  }
  EXPECT_GE(most_runs, 2 * format::kLanes);
  EXPECT_LE(largest_tile, format::kMaxTileBytes);
  EXPECT_GT(largest_tile, 0.85 * format::kMaxTileBytes);
}

TEST(ThreeLayer, ATwoFourMatrixHasOnlyTheFirstLayer) {
  for (const int columns : {512, 509, 510, 511}) {
    const format::Survey survey = survey_of(two_four, Format::kThreeLayer, DType::kBFloat16, columns);
    EXPECT_EQ(survey.codec, "two-four");
    EXPECT_EQ(survey.moves + survey.dummies + survey.outliers, 0);
    EXPECT_EQ(survey.bytes, (8 * format::kRunsAt) + (9 * 4));
  }
  const auto one_surplus = [](int row, int column) { return row == 77 && column >= 508 ? 1 : two_four(row, column); };
  const format::Survey survey = survey_of(one_surplus, Format::kThreeLayer, DType::kBFloat16, 511);
  EXPECT_EQ(survey.codec, "three-layer");
  EXPECT_EQ(survey.moves + survey.outliers, 1);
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
