#include "halfweight/pack.h"

#include <gmock/gmock.h>

#include <cstring>

#include "support/errors.h"
#include "support/tensor_edits.h"
#include "support/tiny_model.h"

namespace halfweight {
namespace {

namespace fs = std::filesystem;
using test::error_of;
using testing::HasSubstr;

class PackTest : public testing::Test {
 protected:
  PackTest() { test::write_tiny_checkpoint(model); }

  test::TempFolder root;
  test::TempFolder source;
  fs::path model = source.path();
  fs::path packed = root.path() / "packed";
  fs::path plain = root.path() / "plain";
};

TEST_F(PackTest, EveryFamilyComesBackBitForBit) {
  for (const char* family : test::kAllFamilies) {
    test::write_tiny_checkpoint(model, {.family = family, .ffn_size = 157, .biases = true});
    const PackReport there = pack(model, packed);
    EXPECT_NO_THROW(open_model(packed, DType::kAuto));
    const PackReport back = unpack(packed, plain);
    EXPECT_LT(there.bytes, back.bytes);
    EXPECT_EQ(there.matrices, back.matrices);
    EXPECT_EQ(there.packed_bytes, back.packed_bytes);
    EXPECT_TRUE(test::read_tensors(plain) == test::read_tensors(model)) << family;
    EXPECT_FALSE(read_config(plain).contains("quantization_config"));
    fs::remove_all(packed);
    fs::remove_all(plain);
  }
}

TEST_F(PackTest, KeepsNegativeZerosSubnormalsAndNans) {
  test::RawTensors tensors = test::read_tensors(model);
  constexpr auto kOdd = std::to_array<Half>({0x8000, 0x0001, 0x8001, 0x7FC1, 0xFF80});
  std::memcpy(tensors["model.layers.0.mlp.up_proj.weight"].bytes.data(), kOdd.data(), sizeof(kOdd));
  test::write_tensors(model, tensors);
  pack(model, packed);
  unpack(packed, plain);
  EXPECT_TRUE(test::read_tensors(plain) == tensors);
}

TEST_F(PackTest, RefusesADenseModelAndAnExistingOutput) {
  EXPECT_THAT(error_of([&] { pack(model, model); }), HasSubstr("already exists"));
  EXPECT_THAT(error_of([&] { unpack(model, model); }), HasSubstr("already exists"));
  test::write_tiny_checkpoint(model, {.sparsity = 0});
  EXPECT_THAT(error_of([&] { pack(model, packed); }), HasSubstr("prune it first"));
  EXPECT_TRUE(fs::is_empty(root.path()));
}

TEST_F(PackTest, ACancelledRunLeavesNothing) {
  const Progress cancel = [](std::string_view stage, std::int64_t done, std::int64_t total) {
    if (stage == "Writing tensors" && 2 * done > total) throw Error("cancelled");
  };
  EXPECT_EQ(error_of([&] { pack(model, packed, {}, cancel); }), "cancelled");
  EXPECT_EQ(error_of([&] { unpack(model, plain, cancel); }), "cancelled");
  EXPECT_TRUE(fs::is_empty(root.path()));
}

}  // namespace
}  // namespace halfweight
