// Every kind of model gives the reference's log-probabilities, through prefill, a mixed step and decode.
#include "backend/harness.h"
#include "support/tiny_model.h"

namespace halfweight::test {
namespace {

using Ask = Harness::Ask;

class Models : public DeviceTest {
 protected:
  static void check(const TinySpec& spec, const MemoryTensors& tensors, Format format = Format::kAuto,
                    int length = 70) {
    check_plan(with_storage(tiny_plan(spec), format), tensors, length);
  }
  static void check_plan(const Plan& plan, const MemoryTensors& tensors, int length) {
    expect_correct_steps(GetParam(), plan, tensors, length);
  }
  static void check(const TinySpec& spec, Format format = Format::kAuto, int length = 70) {
    check(spec, *tiny_tensors(spec), format, length);
  }
};

constexpr std::array kTypes = {DType::kBFloat16, DType::kFloat16};

const char* type_name(DType dtype) { return dtype == DType::kBFloat16 ? "bfloat16" : "float16"; }

TEST_P(Models, VariantsOfOpt) {
  for (const char* variant : {kLikeOpt350m, R"("do_layer_norm_before": false)", R"("word_embed_proj_dim": 131)",
                              R"("_remove_final_layer_norm": true)", R"("enable_bias": false)"}) {
    for (const DType dtype : kTypes) {
      SCOPED_TRACE(text(variant, " ", type_name(dtype)));
      check({.family = "opt",
             .dtype = dtype,
             .hidden_size = 66,
             .heads = 3,
             .ffn_size = 101,
             .tied_head = dtype == DType::kFloat16,
             .extra_config = variant},
            Format::kAuto, 40);
    }
  }
}

TEST_P(Models, TheLastLearnedPosition) {
  const TinySpec spec{.family = "opt", .dtype = DType::kFloat16, .layers = 1, .max_positions = 35};
  Harness harness(GetParam(), with_storage(tiny_plan(spec), Format::kBitmap), *tiny_tensors(spec), {.positions = 35});
  const int request = harness.add_random(33);
  harness.step({{request, 33, Ask::kAll}});
  harness.decode({request}, 2);
  harness.expect_correct();
}

TEST_P(Models, LayerNormOfAResidualFarFromZero) {
  // The mean is thousands of times the spread, which a variance taken in one pass of float32 cannot resolve.
  const TinySpec spec{.family = "opt", .layers = 1};
  const auto tensors = tiny_tensors(spec);
  std::ranges::fill(tensors->values("model.decoder.embed_positions.weight"), 512.0F);
  check(spec, *tensors);
}

TEST_P(Models, RopeOnAdjacentPairsInHalfAHead) {
  for (const int head_dim : {20, 64, 128}) {
    SCOPED_TRACE(text("head size ", head_dim));
    check({.family = "chatglm",
           .dtype = DType::kFloat16,
           .hidden_size = 64,
           .layers = 1,
           .heads = 16,
           .kv_heads = 1,
           .head_dim = head_dim,
           .ffn_size = 107,
           .biases = head_dim == 64});
  }
}

TEST_P(Models, SparseTensorCoreFormats) {
  for (const bool two_four : {false, true}) {
    for (const char* family : {"llama", "opt"}) {
      SCOPED_TRACE(text(family, two_four ? ", 2:4" : ", unstructured"));
      const DType dtype = kTypes[std::string_view(family) == "opt" ? 1 : 0];
      const TinySpec spec{
          .family = family, .dtype = dtype, .sparsity = 0, .hidden_size = 160, .layers = 1, .ffn_size = 300};
      const auto tensors = tiny_tensors(spec);
      std::minstd_rand random(1);
      // The embedding and the head are pruned too.
      for (const PlannedTensor& tensor : tensors_of(tiny_plan(spec))) {
        std::vector<float>& values = tensors->values(tensor.name);
        for (std::size_t i = 0; tensor.shape.size() == 2 && i < values.size(); ++i) {
          if (two_four ? (i + (i / 4)) % 4 < 2 : random() % 5 < 2) values[i] = 0;
        }
      }
      check(spec, *tensors, Format::kThreeLayer, 40);
    }
  }
}

TEST_P(Models, FormatsAtEachSparsity) {
  for (const Format format : {Format::kAuto, Format::kBitmap, Format::kThreeLayer, Format::kDense}) {
    for (const double sparsity : {0.0, 0.5, 0.95, 1.0}) {
      for (const DType dtype : kTypes) {
        SCOPED_TRACE(text("format ", static_cast<int>(format), ", sparsity ", sparsity, ", ", type_name(dtype)));
        check({.dtype = dtype, .sparsity = sparsity, .layers = 1, .tied_head = sparsity == 0.5}, format, 30);
      }
    }
  }
}

TEST_P(Models, GroupsOfHeads) {
  for (const int group : {1, 3, 7, 16, 20}) {
    SCOPED_TRACE(text("group ", group));
    check({.dtype = kTypes[group % 2], .layers = 1, .heads = 2 * group, .kv_heads = 2});
  }
}

TEST_P(Models, HeadSizes) {
  for (const int head_dim : {16, 64, 80, 100, 128, 256}) {
    for (const DType dtype : kTypes) {
      SCOPED_TRACE(text("head size ", head_dim, ", ", type_name(dtype)));
      const char* family = dtype == DType::kBFloat16 ? "qwen3" : "qwen2";
      check({.family = family, .dtype = dtype, .hidden_size = 64, .layers = 1, .head_dim = head_dim}, Format::kAuto,
            140);
    }
  }
}

TEST_P(Models, Windows) {
  for (const int window : {1, 5, 16, 33, 130}) {
    SCOPED_TRACE(text("window ", window));
    check({.family = "mistral", .dtype = DType::kFloat16, .hidden_size = 64, .window = window}, Format::kAuto, 260);
  }
}

TEST_P(Models, SizesThatAreMultiplesOfNothing) {
  for (const DType dtype : kTypes) {
    for (const auto& [hidden, ffn] : {std::pair{67, 131}, {263, 37}, {29, 521}}) {
      SCOPED_TRACE(text("hidden ", hidden, ", ffn ", ffn, ", ", type_name(dtype)));
      check({.dtype = dtype,
             .hidden_size = hidden,
             .heads = 3,
             .kv_heads = 1,
             .head_dim = 22,
             .ffn_size = ffn,
             .vocab_size = 211,
             .tied_head = dtype == DType::kFloat16,
             .biases = true});
    }
  }
}

TEST_P(Models, MatricesOfManyTiles) {
  check({.hidden_size = 640, .layers = 1, .heads = 8, .head_dim = 64, .ffn_size = 1100, .vocab_size = 1000},
        Format::kAuto, 30);
}

// A GPU spreads the norm of a wide residual over several blocks.
TEST_P(Models, WideResiduals) {
  check({.hidden_size = 4096, .layers = 1, .ffn_size = 32, .vocab_size = 50}, Format::kAuto, 23);
  check({.family = "opt",
         .hidden_size = 1152,
         .layers = 1,
         .heads = 9,
         .kv_heads = 9,
         .head_dim = 128,
         .ffn_size = 32,
         .vocab_size = 50},
        Format::kAuto, 23);
}

TEST_P(Models, ScaledRope) {
  check({.dtype = DType::kFloat16,
         .extra_config = R"("rope_scaling": {"type": "yarn", "factor": 8, "original_max_position_embeddings": 64})"});
}

TEST_P(Models, EachLayerHasItsOwnRopeScaleAndWindow) {
  const TinySpec spec{.dtype = DType::kFloat16, .layers = 3};
  Plan plan = tiny_plan(spec);
  plan.ropes.push_back({.frequencies = {1, 0.5F, 0.01F}, .scale = 1.25F, .adjacent = true});
  plan.ropes.emplace_back();
  plan.blocks[1].attention.rope = 1;
  plan.blocks[1].attention.scale_dim = 7;
  plan.blocks[2].attention.rope = 2;
  plan.blocks[2].attention.window = 9;
  check_plan(plan, *tiny_tensors(spec), 70);
}

TEST_P(Models, WeightsOfVeryDifferentSizes) {
  const TinySpec spec{.layers = 1};
  const auto tensors = tiny_tensors(spec);
  for (const char* name : {"model.layers.0.mlp.up_proj.weight", "model.layers.0.self_attn.o_proj.weight"}) {
    std::vector<float>& values = tensors->values(name);
    for (std::size_t i = 0; i < values.size(); i += 7) values[i] *= 0x1p-20F;
    for (std::size_t i = 3; i < values.size(); i += 211) values[i] *= 1024;
  }
  check(spec, *tensors);
}

TEST_P(Models, ScoresBeyondFloat16) {
  // The slowest channel of every q and k is 1024, which adds about 185,000 to every score.
  const TinySpec spec{
      .family = "qwen2", .dtype = DType::kFloat16, .layers = 1, .extra_config = R"("rope_theta": 1e12)"};
  const auto tensors = tiny_tensors(spec);
  for (const char* name : {"model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.k_proj"}) {
    std::vector<float>& bias = tensors->values(text(name, ".bias"));
    for (std::size_t row = spec.head_dim - 1; row < bias.size(); row += spec.head_dim) {
      bias[row] = 1024;
      std::fill_n(&tensors->values(text(name, ".weight"))[row * spec.hidden_size], spec.hidden_size, 0.0F);
    }
  }
  // Float32 resolves such scores to 1/64 only, so this asks for no more than finite answers.
  Harness harness(GetParam(), tiny_plan(spec), *tensors);
  const int request = harness.add_random(40);
  harness.step({{request, 40, Ask::kAll}});
  harness.decode({request}, 2);
  harness.drain();
  ASSERT_EQ(harness.request(request).answers.size(), 42);
  for (const auto& [position, row] : harness.request(request).answers) EXPECT_FALSE(row.empty()) << position;
}

INSTANTIATE_TEST_SUITE_P(Backend, Models, all_devices(), device_label);

}  // namespace
}  // namespace halfweight::test
