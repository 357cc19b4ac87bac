#include "support/errors.h"
#include "support/tensor_edits.h"
#include "support/tiny_model.h"

namespace halfweight {
namespace {

using test::error_of;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr const char* kEmbedding = "model.embed_tokens.weight";
constexpr const char* kHead = "lm_head.weight";
constexpr const char* kUp = "model.layers.1.mlp.up_proj.weight";

class ModelTest : public testing::Test {
 protected:
  test::RawTensors write(const test::TinySpec& spec = {}) {
    test::write_tiny_checkpoint(folder.path(), spec);
    return test::read_tensors(folder.path());
  }
  Model open(DType dtype = DType::kAuto) { return open_model(folder.path(), dtype); }
  Model open(const test::RawTensors& tensors) {
    test::write_tensors(folder.path(), tensors);
    return open();
  }
  std::string error_with_config(const test::TinySpec& spec) {
    test::write_file(folder.path() / kConfigName, test::tiny_config(spec));
    return error_of([&] { open(); });
  }
  static std::string head_of(const Model& model) { return model.plan.matrices.back().parts[0].weight; }

  test::TempFolder folder;
};

TEST_F(ModelTest, ReadsEveryFamilyInItsOwnType) {
  for (const char* family : test::kAllFamilies) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      const test::TinySpec spec{.family = family, .dtype = dtype, .biases = true};
      write(spec);
      const Model model = open();
      EXPECT_EQ(model.family, family);
      EXPECT_EQ(model.plan.dtype, dtype);
      EXPECT_THAT(model.notices, IsEmpty());
      const auto tensors = test::tiny_tensors(spec);
      for (const PlannedMatrix& linear : model.plan.matrices) {
        std::vector<Half> read(static_cast<std::size_t>(linear.rows() - 1) * linear.columns);
        std::vector<Half> expected = read;
        linear.read_rows(*model.tensors, 1, dtype, read);
        linear.read_rows(*tensors, 1, dtype, expected);
        EXPECT_EQ(read, expected);
        EXPECT_EQ(linear.read_bias(*model.tensors), linear.read_bias(*tensors));
      }
    }
  }
}

TEST_F(ModelTest, SaysWhenWeightsAreRounded) {
  test::RawTensors tensors = write();
  EXPECT_THAT(open(DType::kFloat16).notices, ElementsAre(HasSubstr("bfloat16 weights run in float16")));
  for (auto& [name, tensor] : tensors) tensor = test::float32_tensor(tensor.shape, test::floats_of(tensor));
  EXPECT_THAT(open(tensors).notices, ElementsAre(HasSubstr("float32 weights run in bfloat16")));
}

TEST_F(ModelTest, ATiedHeadMayBeSavedUnderEitherNameOrBoth) {
  test::RawTensors tensors = write({.tied_head = true});
  EXPECT_EQ(head_of(open()), kEmbedding);
  tensors[kHead] = tensors[kEmbedding];
  EXPECT_EQ(head_of(open(tensors)), kEmbedding);

  tensors[kHead].bytes[0] ^= std::byte{1};
  const Model untied = open(tensors);
  EXPECT_EQ(head_of(untied), kHead);
  EXPECT_THAT(untied.notices, ElementsAre(HasSubstr("differs")));

  tensors.erase(kEmbedding);
  EXPECT_EQ(open(tensors).plan.matrices.front().parts[0].weight, kHead);
}

TEST_F(ModelTest, JoinsTheEndTokensOfBothConfigs) {
  write();
  test::write_file(folder.path() / kGenerationConfigName, R"({"eos_token_id": [7, 2, -1, 200]})");
  EXPECT_THAT(open().eos_token_ids, ElementsAre(7, 2));
  EXPECT_EQ(open().bos_token_id, 1);
}

TEST_F(ModelTest, RefusesAConfigThatDisagreesWithTheWeights) {
  write({.biases = true});
  EXPECT_THAT(error_with_config({.layers = 3, .biases = true}), AllOf(HasSubstr("layers.2."), HasSubstr("is missing")));
  EXPECT_THAT(error_with_config({.layers = 1, .biases = true}), AllOf(HasSubstr("layers.1."), HasSubstr("without it")));
  EXPECT_THAT(error_with_config({.ffn_size = 80, .biases = true}),
              AllOf(HasSubstr("[160, 96]"), HasSubstr("[80, 96]")));
  EXPECT_THAT(error_with_config({}), AllOf(HasSubstr(".bias"), HasSubstr("without it")));
}

TEST_F(ModelTest, NamesTensorsThatItCannotUse) {
  test::RawTensors tensors = write();
  tensors[kUp].type = *find_element_type("I16");
  EXPECT_THAT(error_of([&] { open(tensors); }), AllOf(HasSubstr(kUp), HasSubstr("I16")));
  tensors[std::string(kUp) + "_orig"] = tensors[kUp];
  tensors.erase(kUp);
  EXPECT_THAT(error_of([&] { open(tensors); }), HasSubstr("weight_mask"));
}

TEST_F(ModelTest, SkipsTensorsThatCannotChangeTheLogits) {
  test::RawTensors tensors = write();
  tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = test::float32_tensor({1}, {1});
  EXPECT_THAT(open(tensors).notices, IsEmpty());
  tensors["v_head.summary.weight"] = test::float32_tensor({1}, {1});
  EXPECT_THAT(open(tensors).notices, ElementsAre(HasSubstr("v_head")));
}

}  // namespace
}  // namespace halfweight
