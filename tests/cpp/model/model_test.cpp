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

TEST_F(ModelTest, AnyRangeOfRowsOfTheExpertsIsPartOfTheWhole) {
  for (const char* family : test::kMixtures) {
    write({.family = family, .hidden_size = 40, .layers = 1, .ffn_size = 35, .experts = 3});
    const Model model = open();
    const Mlp& mlp = model.plan.blocks[0].mlp;
    for (const PlannedMatrix& stack : {model.plan.matrices[mlp.up], model.plan.matrices[mlp.down]}) {
      const auto read = [&](const PlannedMatrix& matrix, std::int64_t first, std::int64_t rows) {
        std::vector<Half> values(rows * matrix.columns);
        matrix.read_rows(*model.tensors, first, DType::kBFloat16, values);
        return values;
      };
      const std::vector<Half> whole = read(stack, 0, stack.rows());
      const auto expect_rows = [&](const std::vector<Half>& values, std::int64_t first) {
        EXPECT_TRUE(std::ranges::equal(values, std::span(whole).subspan(first * stack.columns, values.size())))
            << family << " " << stack.name << " from row " << first;
      };
      for (int first = 1; first < stack.rows(); first += 17)
        expect_rows(read(stack, first, std::min(50, stack.rows() - first)), first);
      expect_rows(read(stack.expert(2), 0, stack.expert_rows()), 2L * stack.expert_rows());
    }
  }
}

TEST_F(ModelTest, ARouterIsNeverRounded) {
  write({.family = "mixtral"});
  const Plan plan = open_model(folder.path(), {.values = Values::kInt4, .activations = Activations::kFp8}).plan;
  const Mlp& mlp = plan.blocks[0].mlp;
  EXPECT_EQ(plan.matrices[mlp.up].storage.values(), Values::kInt4);
  ASSERT_TRUE(mlp.router);
  const PlannedMatrix& router = plan.matrices[mlp.router.value_or(Router{}).matrix];
  EXPECT_EQ(router.storage.values(), Values::kExact);
  EXPECT_FALSE(router.fp8_activations);
}

TEST_F(ModelTest, ActivationsAreFp8ByDefaultOnlyWhereTheCheckpointDeclaresThem) {
  const auto fp8_matrices = [&](const std::string& quantization, Activations activations) {
    test::RawTensors tensors = write({.extra_config = R"("quantization_config": )" + quantization});
    const std::string name = "model.layers.1.mlp.down_proj.weight";
    tensors[name].type = kStoredFp8;
    tensors[name].bytes.resize(tensors[name].bytes.size() / 2);
    tensors[name + "_scale"] = test::float32_tensor({1}, {1});
    test::write_tensors(folder.path(), tensors);
    const Plan plan = open_model(folder.path(), {.activations = activations}).plan;
    return std::ranges::count(plan.matrices, true, &PlannedMatrix::fp8_activations);
  };
  const auto with_inputs = [](const char* inputs) {
    return text(R"({"format": "float-quantized", "config_groups": {"a": {"weights": {"type": "float"}, )",
                R"("input_activations": )", inputs, "}}}");
  };
  const std::string declared = with_inputs(R"({"type": "float", "num_bits": 8, "dynamic": true})");
  EXPECT_EQ(fp8_matrices(declared, Activations::kAuto), 1);
  EXPECT_EQ(fp8_matrices(R"({"quant_method": "fp8", "activation_scheme": "dynamic"})", Activations::kAuto), 1);
  EXPECT_EQ(fp8_matrices(with_inputs("null"), Activations::kAuto), 0);
  EXPECT_EQ(fp8_matrices(with_inputs(R"({"type": "int", "num_bits": 8})"), Activations::kAuto), 0);
  EXPECT_EQ(fp8_matrices(declared, Activations::kExact), 0);
  EXPECT_EQ(fp8_matrices(with_inputs("null"), Activations::kFp8), 8);
  write_new_file(folder.path() / "hf_quant_config.json", R"({"quantization": {"quant_algo": "FP8"}})");
  EXPECT_EQ(fp8_matrices("null", Activations::kAuto), 1) << "ModelOpt declares them in a file of its own";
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
