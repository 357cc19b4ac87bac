// The quantizer, and the grouped codecs' tiles through the decoder that the GPU runs.
#include <gtest/gtest.h>

#include "format/quantized_samples.h"
#include "format/reference.h"
#include "format/samples.h"
#include "format/survey.h"

namespace halfweight::test {
namespace {

using format::LevelType;

constexpr std::array kLevelTypes{LevelType::kInt4, LevelType::kInt8, LevelType::kFp8, LevelType::kFp4};
constexpr std::array kHalfTypes{DType::kBFloat16, DType::kFloat16};

TEST(SmallFloat, AgreesWithTheHostsConversions) {
  for (const DType dtype : kHalfTypes) {
    const format::SmallFloat type = format::float_format(dtype);
    for (unsigned bits = 1; std::isfinite(to_float(bits + 1, dtype)); ++bits) {
      const float value = to_float(bits, dtype);
      ASSERT_EQ(type.decode(bits + 0x8000), -value);
      const float tie = std::midpoint(value, to_float(bits + 1, dtype));
      for (const float near : {value, -tie, std::nextafter(tie, 0.0F), std::nextafter(tie, INFINITY)}) {
        ASSERT_EQ(type.encode(near), to_half(near, dtype)) << near;
      }
    }
  }
}

TEST(SmallFloat, HasTheValuesOfE4m3) {
  EXPECT_EQ(format::e4m3().decode(0x01), 0x1p-9F);
  EXPECT_EQ(format::e4m3().decode(0x38), 1);
  EXPECT_EQ(format::e4m3().decode(0xFE), -448);
  for (unsigned bits = 0; bits < 0x7F; ++bits) EXPECT_EQ(format::e4m3().encode(format::e4m3().decode(bits)), bits);
  EXPECT_EQ(format::e4m3().round(17), 16);
  EXPECT_EQ(format::e4m3().round(19), 20);
}

TEST(SmallFloat, HasTheValuesOfE2m1) {
  for (unsigned bits = 0; const float value : {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F}) {
    EXPECT_EQ(format::e2m1().decode(bits + 8), -value);
    EXPECT_EQ(format::e2m1().encode(value), bits++);
  }
}

TEST(GroupQuantizer, TakesTheNearestLevelAndKeepsZeros) {
  for (const DType dtype : kHalfTypes) {
    const Sample sample = random_sample(9, 200, dtype, uniform(0.7));
    for (const LevelType type : kLevelTypes) {
      for (const QuantizedKind& kind : every_kind(type)) {
        if (kind.has_wide_scales || kind.group_size > 64) continue;
        const format::Quantization quantization{type, kind.group_size, kind.has_zero_points};
        const format::QuantizedRows rows = quantize(quantization, sample.weights, sample.columns, dtype);
        const format::QuantizedView view = view_of(quantization, rows, sample.columns);
        for (int i = 0; i < std::ssize(sample.weights); ++i) {
          const format::LevelGrid grid = view.grid(i / sample.columns, i % sample.columns / view.group_columns);
          const double weight = to_float(sample.weights[i], dtype);
          const double error = std::abs(grid.value(rows.levels[i]) - weight);
          ASSERT_EQ(to_float(to_half(grid.scale, dtype), dtype), grid.scale);
          // FP8 keeps four bits of a weight and FP4 two. An integer grid may end a step short of the group's range.
          const double share = type == LevelType::kFp4 ? 4 : 16;
          const double step = std::abs(grid.scale) * (type == LevelType::kFp8 ? 0x1p-9 : 1.01);
          ASSERT_LE(error, weight == 0 ? 0 : step + (std::abs(weight) / (is_float(type) ? share : 100))) << i;
          for (const int other : {rows.levels[i] - 1, rows.levels[i] + 1}) {
            if (other < 0 || other >= 1 << bits_of(type) || (type == LevelType::kFp8 && other % 128 == 127)) continue;
            ASSERT_LE(error, std::abs(grid.value(other) - weight) * 1.001) << i;
          }
        }
      }
    }
  }
}

TEST(GroupQuantizer, ChoosesAGroupSizeThatDividesTheWidth) {
  EXPECT_EQ(format::rounding_of(Values::kInt4, 4096).value().group_size, 128);
  EXPECT_EQ(format::rounding_of(Values::kInt4, 576).value().group_size, 64);
  EXPECT_EQ(format::rounding_of(Values::kInt4, 100).value().group_size, 32);
  EXPECT_EQ(format::rounding_of(Values::kFp8, 4096).value().group_size, 0);
  EXPECT_FALSE(format::rounding_of(Values::kInt8, 4096));
}

TEST(Dequantize, RestoresTheModelsColumnOrder) {
  const format::Quantization quantization{.group_size = 2, .has_zero_points = true, .column_order = {2, 0, 1}};
  EXPECT_EQ(dequantize(quantization, {.levels = {0, 15, 4}, .scales = {2, -1}, .zero_points = {3, 9}}, 3),
            (std::vector<float>{24, 5, -6}));
}

TEST(GroupedTiles, DecodeToTheCheckpointsWeights) {
  for (const DType dtype : kHalfTypes) {
    for (const LevelType type : kLevelTypes) {
      for (const QuantizedKind& kind : every_kind(type)) {
        const QuantizedSample sample = quantized_sample(kind, 70, 300, dtype);
        const std::vector<float> exact = sample.weights();
        const std::vector<Half> found = unpack(pack(sample.quantization, sample.stored, sample.columns, dtype));
        for (std::size_t i = 0; i < exact.size(); ++i) {
          const float rounded = to_float(to_half(exact[i], dtype), dtype);
          // A float16 subnormal is rounded by the decoder, and again with its row's scale.
          const bool same = !kind.has_wide_scales && (dtype == DType::kBFloat16 || std::abs(exact[i]) > 0x1p-10F);
          // So is the product of an FP4 level with a wide scale's low part, in a row with a far larger scale.
          const double bound = rounding_bound(exact[i], dtype) + (type == LevelType::kFp4 ? 0x1p-21 : 0);
          ASSERT_NEAR(to_float(found[i], dtype), same ? rounded : exact[i], same ? 0 : bound)
              << sample.name << ", type " << static_cast<int>(type) << ", weight " << i;
        }
      }
    }
  }
}

TEST(GroupedTiles, HoldTwoFourInt4WithTheWeightsOfDenseInt4) {
  for (const DType dtype : kHalfTypes) {
    for (const QuantizedKind& kind : every_kind(LevelType::kInt4)) {
      QuantizedSample sample = quantized_sample(kind, 70, 301, dtype, two_of_four);
      const auto packed = [&](Format format) { return pack(sample.quantization, sample.stored, 301, dtype, format); };
      ASSERT_EQ(packed(Format::kAuto).packing.codec, named("two-four-int4")) << sample.name;
      EXPECT_TRUE(decode(packed(Format::kAuto)) == decode(packed(Format::kDense))) << sample.name;
      // Of four different levels, at most one is the zero point.
      std::iota(sample.stored.levels.end() - 5, sample.stored.levels.end() - 1, 0);
      EXPECT_EQ(packed(Format::kAuto).packing.codec, named("int4")) << sample.name;
    }
  }
}

TEST(Survey, CountsTheNonZerosOfLevels) {
  for (const LevelType type : kLevelTypes) {
    for (const QuantizedKind& kind : every_kind(type)) {
      const QuantizedSample sample = quantized_sample(kind, 20, 300, DType::kBFloat16, uniform(0.7));
      EXPECT_EQ(survey(sample.quantization, sample.stored, 300, DType::kBFloat16, Format::kAuto).nonzeros,
                (20 * 300) - std::ranges::count(sample.weights(), 0.0F))
          << sample.name;
    }
  }
}

TEST(GroupedTiles, StoreOnlyTheFieldsThatTheMatrixNeeds) {
  const auto bits = [](const QuantizedKind& kind) {
    const QuantizedSample sample = quantized_sample(kind, 64, 256, DType::kBFloat16);
    return 8.0 * pack(sample.quantization, sample.stored, 256, DType::kBFloat16).packing.largest_tile / (64 * 128);
  };
  EXPECT_EQ(bits({LevelType::kInt4, 128}), 4.125);
  EXPECT_EQ(bits({LevelType::kInt4, 32}), 4.5);
  EXPECT_EQ(bits({LevelType::kFp4, 32}), 4.5);
  EXPECT_EQ(bits({LevelType::kInt4, 128, true}), 4.1875);
  EXPECT_EQ(bits({LevelType::kInt4, 128, true, true}), 4.3125);
  EXPECT_EQ(bits({LevelType::kFp8, 0, false, true}), 8);
  EXPECT_EQ(bits({LevelType::kFp8, 128, false, true}), 8.25);
}

TEST(GroupedTiles, LeaveInt8WithRowScalesToTheInt8Codecs) {
  for (const auto& [density, codec] : {std::pair{1.0, "dense8"}, {0.5, "bitmap8"}}) {
    const QuantizedSample sample = quantized_sample({LevelType::kInt8}, 64, 256, DType::kFloat16, uniform(density));
    EXPECT_EQ(survey(sample.quantization, sample.stored, 256, DType::kFloat16, Format::kAuto).codec, codec);
    const std::vector<Half> found = unpack(pack(sample.quantization, sample.stored, 256, DType::kFloat16));
    EXPECT_TRUE(std::ranges::equal(found, sample.weights(), [](Half value, float exact) {
      return to_float(value, DType::kFloat16) == to_float(to_half(exact, DType::kFloat16), DType::kFloat16);
    }));
  }
}

TEST(GroupedTiles, RefuseAScaleThatWouldOverflow) {
  const std::vector<Half> largest(64, 0x7F7F);
  EXPECT_THROW(format::pack(largest, 64, named("int4")), InvalidArgument);
}

}  // namespace
}  // namespace halfweight::test
