#include <gmock/gmock.h>

#include <map>

#include "format/quantized_samples.h"
#include "model/plan.h"
#include "support/memory_tensors.h"

namespace halfweight {
namespace {

constexpr int kStackColumns = 300;

// Its matrices, stacked in the order in which they were added, are the one matrix of `plan`.
class QuantizedStack : public test::MemoryTensors {
 public:
  explicit QuantizedStack(const std::vector<test::QuantizedKind>& kinds) {
    PlannedMatrix& matrix = plan.matrices.emplace_back(PlannedMatrix{.name = "stack", .columns = kStackColumns});
    for (int rows = 7; const test::QuantizedKind& kind : kinds) {
      const std::string name = text(rows += 70);
      const test::QuantizedSample& sample = samples_[name] =
          test::quantized_sample(kind, rows, kStackColumns, DType::kFloat16);
      infos_[name] = {name, kStoredFloat16, {rows, kStackColumns}, sample.quantization};
      // The part starts within its tensor, as a slice of a fused tensor does.
      matrix.parts.push_back({.weight = name, .rows = rows - 3, .first_row = 3});
      const std::vector<float> part = sample.weights();
      weights.insert(weights.end(), part.begin() + (3L * kStackColumns), part.end());
    }
    assign_quantization(plan, *this, notices);
  }

  [[nodiscard]] const TensorInfo& info(const std::string& name) const final { return infos_.at(name); }
  [[nodiscard]] QuantizedRows read_quantized(const std::string& name, std::int64_t first_row,
                                             std::int64_t rows) const final {
    const test::QuantizedSample& sample = samples_.at(name);
    const auto slice = [&]<typename Values>(const Values& values) {
      const std::int64_t width = std::ssize(values) / sample.rows;
      return Values(values.begin() + (first_row * width), values.begin() + ((first_row + rows) * width));
    };
    return {slice(sample.stored.levels), slice(sample.stored.scales), slice(sample.stored.zero_points)};
  }

  Plan plan;
  std::vector<float> weights;
  std::vector<std::string> notices;

 private:
  std::map<std::string, test::QuantizedSample> samples_;
  std::map<std::string, TensorInfo> infos_;
};

TEST(Stacking, PartsThatDifferTakeOneQuantizationThatKeepsEveryWeight) {
  using enum LevelType;
  const std::vector<std::pair<std::vector<test::QuantizedKind>, Quantization>> cases = {
      {{{kInt4, 128}, {kInt4, 128}, {kInt4, 128}}, {kInt4, 128, false}},
      {{{kInt4, 96}, {kInt4, 64, true}, {kInt4, 0}}, {kInt4, 32, true}},
      {{{kInt4, 128}, {kInt8, 0}, {kInt4, 256}}, {kInt8, 128, true}},
      {{{kInt8, 0}, {kInt8, 0, true}}, {kInt8, 0, true}},
      {{{kFp8, 0}, {kFp8, 128}}, {kFp8, 128, false}},
  };
  QuantizedRows reused;
  for (const auto& [kinds, expected] : cases) {
    const QuantizedStack stack(kinds);
    const PlannedMatrix& matrix = stack.plan.matrices.front();
    ASSERT_TRUE(matrix.quantization == expected);
    EXPECT_THAT(stack.notices, testing::IsEmpty());
    EXPECT_TRUE(dequantize(expected, matrix.read_quantized(stack, 0, matrix.rows()), kStackColumns) == stack.weights);
    matrix.read_quantized(stack, 50, 160, reused);
    EXPECT_TRUE(std::ranges::equal(dequantize(expected, reused, kStackColumns),
                                   std::span(stack.weights).subspan(50L * kStackColumns, 160L * kStackColumns)));
  }
}

TEST(Stacking, IntegersAndFp8AreDequantizedWithANotice) {
  const QuantizedStack stack({{LevelType::kInt8, 0}, {LevelType::kFp8, 0}});
  EXPECT_FALSE(stack.plan.matrices.front().quantization);
  EXPECT_THAT(stack.notices, testing::ElementsAre(testing::HasSubstr("mix integers and FP8")));
}

}  // namespace
}  // namespace halfweight
