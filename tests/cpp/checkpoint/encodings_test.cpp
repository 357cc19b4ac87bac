#include <gmock/gmock.h>

#include <array>
#include <random>

#include "base/parallel.h"
#include "support/errors.h"
#include "support/temp_folder.h"
#include "support/tensor_edits.h"

namespace halfweight {
namespace {

using test::error_of;
using test::RawTensor;
using test::RawTensors;
using testing::HasSubstr;

enum class Form : std::uint8_t { kBitmask, kOldBitmask, kBitmask24, kMasked };
constexpr std::array kForms = {Form::kBitmask, Form::kOldBitmask, Form::kBitmask24, Form::kMasked};
constexpr Half kOne = 0x3F80;

template <typename T>
RawTensor raw(std::string_view type, const std::vector<std::int64_t>& shape, const std::vector<T>& values) {
  const std::span<const std::byte> bytes = std::as_bytes(std::span(values));
  return {*find_element_type(type), shape, {bytes.begin(), bytes.end()}};
}

// A bfloat16 matrix "q.weight", and its parts by a slow statement of each form.
struct Sample {
  Sample(Form form, std::int64_t rows, std::int64_t columns, std::mt19937& random) {
    const std::int64_t stride = (columns + 7) / 8;
    std::vector<Half> original;
    std::vector<Half> flags;
    std::vector<Half> values;
    std::vector<std::uint8_t> bits(rows * stride);
    std::vector<std::int64_t> offsets;
    for (std::int64_t row = 0; row < rows; ++row) {
      offsets.push_back(std::ssize(values));
      const auto quarters = random() % 5;  // Some rows are empty, and some full.
      bool keep = false;
      for (std::int64_t column = 0; column < columns; ++column) {
        keep = form != Form::kBitmask24 ? random() % 4 < quarters : column % 2 == 0 ? random() % 2 == 0 : !keep;
        original.push_back(random() & 0xBFFF);
        flags.push_back(keep ? kOne : 0);
        dense.push_back(keep ? original.back() : 0);
        if (keep) values.push_back(original.back());
        bits[(row * stride) + (column / 8)] |= static_cast<unsigned>(keep) << (column % 8);
      }
    }
    const std::string stem = form == Form::kOldBitmask ? "q.weight" : "q";
    if (form == Form::kMasked) {
      parts["q.weight_orig"] = raw("BF16", {rows, columns}, original);
      parts["q.weight_mask"] = raw("BF16", {rows, columns}, flags);
      return;
    }
    parts[stem + ".bitmask"] = raw("U8", {rows, stride}, bits);
    if (form == Form::kBitmask24) {
      parts["q.shape"] = raw("I64", {2, 1}, std::vector{rows, columns});
      parts["q.compressed"] = raw("BF16", {rows, columns / 2}, values);
    } else {
      parts[stem + ".shape"] = raw("I64", {2}, std::vector{rows, columns});
      parts[stem + ".compressed"] = raw("BF16", {std::ssize(values)}, values);
      parts[stem + ".row_offsets"] = raw("I64", {rows}, offsets);
    }
  }

  std::vector<Half> dense;
  RawTensors parts;
};

class SparseTensorTest : public testing::Test {
 protected:
  std::string error_with(const RawTensors& parts) {
    test::write_tensors(folder.path(), parts);
    return error_of([&] {
      const Checkpoint checkpoint(folder.path());
      return checkpoint.read_stored("q.weight").size();
    });
  }

  test::TempFolder folder;
  std::mt19937 random{5};
};

TEST_F(SparseTensorTest, AnyRangeOfAnyFormReadsAsTheDenseMatrix) {
  for (const Form form : kForms) {
    for (const auto& shape : {std::pair<std::int64_t, std::int64_t>{1, 4}, {9, 64}, {33, 132}, {600, 1004}}) {
      const std::int64_t rows = shape.first;
      const std::int64_t columns = shape.second;
      const Sample sample(form, rows, columns, random);
      test::write_tensors(folder.path(), sample.parts);
      const Checkpoint checkpoint(folder.path());
      ASSERT_EQ(checkpoint.tensors().size(), 1);
      EXPECT_THAT(checkpoint.info("q.weight").shape, testing::ElementsAre(rows, columns));

      parallel_for(8, [&](std::int64_t i) {
        const std::int64_t first = rows * i / 16;
        std::vector<Half> out((rows - (2 * first)) * columns);
        checkpoint.read_rows("q.weight", first, DType::kBFloat16, out);
        const std::span<const Half> expected = std::span(sample.dense).subspan(first * columns, out.size());
        EXPECT_TRUE(std::ranges::equal(out, expected));
        std::vector<Half> inner(out.size() - 2);
        checkpoint.read_stored("q.weight", (first * columns) + 1, std::as_writable_bytes(std::span(inner)));
        EXPECT_TRUE(std::ranges::equal(inner, expected.subspan(1, inner.size())));
      });
      std::vector<Half> row(columns);
      EXPECT_THAT(error_of([&] { checkpoint.read_rows("q.weight", rows, DType::kBFloat16, row); }),
                  HasSubstr("reaches past"));
    }
  }
}

TEST_F(SparseTensorTest, NamesThePartThatDisagrees) {
  const RawTensors good = Sample(Form::kBitmask, 5, 12, random).parts;
  RawTensors parts = good;
  parts["q.bitmask"].bytes[4] ^= std::byte{1};
  EXPECT_THAT(error_with(parts), HasSubstr(R"(row 2 of tensor "q.bitmask")"));
  parts = good;
  parts["q.row_offsets"].bytes[15] = std::byte{0x80};
  EXPECT_THAT(error_with(parts), HasSubstr(R"("q.row_offsets" do not rise)"));
  parts = good;
  parts["q.shape"].bytes[0] = std::byte{6};
  EXPECT_THAT(error_with(parts), HasSubstr("call for U8 [6, 2]"));
  parts = good;
  parts["q.weight"] = test::float32_tensor({1}, {1});
  EXPECT_THAT(error_with(parts), HasSubstr("two forms"));

  parts = Sample(Form::kMasked, 5, 12, random).parts;
  parts["q.weight_mask"].bytes[1] = std::byte{0x40};
  EXPECT_THAT(error_with(parts), HasSubstr("other than 0 and 1"));
}

TEST_F(SparseTensorTest, ABitPastTheLastColumnIsRefused) {
  EXPECT_THAT(error_with({{"q.shape", raw<std::int64_t>("I64", {2}, {1, 4})},
                          {"q.compressed", raw<Half>("BF16", {1}, {kOne})},
                          {"q.bitmask", raw<std::uint8_t>("U8", {1, 1}, {0x10})},
                          {"q.row_offsets", raw<std::int64_t>("I64", {1}, {0})}}),
              HasSubstr("row 0"));
}

// Each change is one that the other parts can tell, so none may load.
TEST_F(SparseTensorTest, EveryMutationOfThePartsIsRefusedInOneLine) {
  for (int round = 0; round < 400; ++round) {
    RawTensors parts = Sample(kForms[round % kForms.size()], 7, 76, random).parts;
    const auto part = std::next(parts.begin(), static_cast<int>(random() % parts.size()));
    const std::string name = part->first;
    RawTensor& tensor = part->second;
    const bool holds_values = name.ends_with(".compressed") || name.ends_with("_orig");
    const auto kind = random() % (holds_values ? 3 : 6);
    if (kind == 0) {
      parts.erase(part);
    } else if (kind == 1) {
      tensor.bytes.resize(tensor.bytes.size() + (tensor.bytes.size() / tensor.shape.front()));
      ++tensor.shape.front();
    } else if (kind == 2) {
      tensor.type = *find_element_type(tensor.type.bytes == 1 ? "I8" : tensor.type.bytes == 2 ? "I16" : "F64");
    } else {
      std::size_t bit = random() % (8 * tensor.bytes.size());
      if (name == "q.shape" || name == "q.weight.shape") bit |= 4;  // A few more columns of zeros would be consistent.
      tensor.bytes[bit / 8] ^= static_cast<std::byte>(1U << (bit % 8));
    }
    EXPECT_THAT(error_with(parts), HasSubstr("\"q.")) << name << " in round " << round;
  }
}

}  // namespace
}  // namespace halfweight
