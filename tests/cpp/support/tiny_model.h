// Tiny models with random weights, in memory or as checkpoint folders. A test that includes this uses the model layer.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "base/text.h"
#include "checkpoint/safetensors_writer.h"
#include "model/decoder.h"
#include "model/families/families.h"
#include "model/model.h"
#include "support/memory_tensors.h"
#include "support/temp_folder.h"

namespace halfweight::test {

/// The families without experts, and those with them.
inline constexpr std::array kFamilies = {"llama", "mistral", "ministral3", "qwen2",   "qwen3", "gemma2", "gemma3_text",
                                         "phi3",  "granite", "olmo2",      "smollm3", "opt",   "chatglm"};
inline constexpr std::array kMixtures = {"qwen3_moe", "mixtral", "granitemoe", "gpt_oss"};
inline const std::vector<const char*> kAllFamilies = [] {
  std::vector<const char*> all(kFamilies.begin(), kFamilies.end());
  all.insert(all.end(), kMixtures.begin(), kMixtures.end());
  return all;
}();
/// As an OPT's `extra_config`: post-norm, and an embedding that is narrower than the blocks.
inline constexpr const char* kLikeOpt350m = R"("do_layer_norm_before": false, "word_embed_proj_dim": 40)";

struct TinySpec {
  std::string family = "llama";
  DType dtype = DType::kBFloat16;
  /// The chance that a weight of a block is zero.
  double sparsity = 0.5;
  int hidden_size = 96;
  int layers = 2;
  int heads = 4;
  /// OPT ignores these two: it has no groups, and its heads share out `hidden_size`.
  int kv_heads = 2;
  int head_dim = 32;
  /// In a mixture, the width of one expert.
  int ffn_size = 160;
  int vocab_size = 200;
  int max_positions = 512;
  /// The sliding window, or 0. Gemma and gpt-oss have it in every other layer, SmolLM3 in the layers without RoPE, and
  /// Llama, Granite and OLMo 2 in none.
  int window = 0;
  bool tied_head = false;
  /// Sets the keys that ask for biases, in the families that have them off by default.
  bool biases = false;
  Token eos_token_id = 2;
  /// Only mixtures use these.
  int experts = 8;
  int chosen = 2;
  std::uint32_t seed = 1;
  /// More members of the config, such as `"rope_theta": 500`. They replace those of the same name.
  std::string extra_config;
};

/// The members that only some families have, each with a comma after it. Their values are such that each matters
/// within a few layers and tokens.
inline std::string tiny_family_config(const TinySpec& spec) {
  std::string experts =
      text(R"("num_local_experts": )", spec.experts, R"(, "num_experts_per_tok": )", spec.chosen, ", ");
  const char* const multipliers =
      R"("embedding_multiplier": 6, "attention_multiplier": 0.25, "residual_multiplier": 0.4, )"
      R"("logits_scaling": 1.5, "rms_norm_eps": 0.01, )";
  if (spec.family == "granite") return multipliers;
  if (spec.family == "granitemoe") return multipliers + experts;
  if (spec.family == "mixtral" || spec.family == "gpt_oss") return experts;
  if (spec.family == "qwen3_moe")
    return text(experts, R"("moe_intermediate_size": )", spec.ffn_size, R"(, "norm_topk_prob": true, )");
  if (spec.family == "gemma2")
    return R"("query_pre_attn_scalar": 20, "attn_logit_softcapping": 2, "final_logit_softcapping": 3, )";
  if (spec.family == "gemma3_text") return R"("query_pre_attn_scalar": 20, "sliding_window_pattern": 2, )";
  if (spec.family == "phi3") return R"("partial_rotary_factor": 0.5, )";
  if (spec.family == "smollm3") return R"("no_rope_layer_interval": 2, )";
  if (spec.family == "ministral3") {
    return R"("rope_parameters": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16, )"
           R"("llama_4_scaling_beta": 0.5}, )";
  }
  if (spec.family == "opt") return text(R"("ffn_dim": )", spec.ffn_size, ", ");
  if (spec.family != "chatglm") return "";
  return text(std::boolalpha, R"("num_layers": )", spec.layers, R"(, "multi_query_group_num": )", spec.kv_heads,
              R"(, "kv_channels": )", spec.head_dim, R"(, "ffn_hidden_size": )", spec.ffn_size,
              R"(, "padded_vocab_size": )", spec.vocab_size, R"(, "seq_length": )", spec.max_positions,
              R"(, "add_bias_linear": )", spec.biases, R"(, "add_qkv_bias": true, "multi_query_attention": true, )");
}

/// The text of `config.json`.
inline std::string tiny_config(const TinySpec& spec) {
  const bool lacks_window = spec.family == "llama" || spec.family.starts_with("granite") || spec.family == "olmo2";
  return text(std::boolalpha, "{", tiny_family_config(spec), R"("model_type": ")", spec.family, R"(", "hidden_size": )",
              spec.hidden_size, R"(, "num_hidden_layers": )", spec.layers, R"(, "num_attention_heads": )", spec.heads,
              R"(, "num_key_value_heads": )", spec.kv_heads, R"(, "head_dim": )", spec.head_dim,
              R"(, "intermediate_size": )", spec.ffn_size, R"(, "vocab_size": )", spec.vocab_size,
              R"(, "max_position_embeddings": )", spec.max_positions, R"(, "sliding_window": )",
              spec.window > 0 && !lacks_window ? text(spec.window) : "null", R"(, "use_sliding_window": )",
              spec.window > 0, R"(, "max_window_layers": 0, "tie_word_embeddings": )", spec.tied_head,
              R"(, "attention_bias": )", spec.biases, R"(, "mlp_bias": )", spec.biases,
              R"(, "bos_token_id": 1, "eos_token_id": )", spec.eos_token_id, spec.extra_config.empty() ? "" : ", ",
              spec.extra_config, "}");
}

inline Plan with_storage(Plan plan, Storage storage) {
  assign_storage(plan, storage);
  return plan;
}

inline Plan tiny_plan(const TinySpec& spec) {
  return make_plan(describe_decoder(JsonObject::parse(tiny_config(spec), "config.json")), spec.dtype);
}

/// The tensors of `tiny_plan(spec)`. Every value is exact in `spec.dtype`, and activations stay near 1.
inline std::shared_ptr<MemoryTensors> tiny_tensors(const TinySpec& spec) {
  auto tensors = std::make_shared<MemoryTensors>();
  std::mt19937 random(spec.seed);
  std::normal_distribution<float> normal;
  for (const PlannedTensor& tensor : tensors_of(tiny_plan(spec))) {
    const bool is_vector = tensor.role == TensorRole::kNorm || tensor.role == TensorRole::kBias;
    const float mean = tensor.role == TensorRole::kNorm ? 1 - tensor.offset : 0;
    float deviation = is_vector ? 0.2F : 1 / std::sqrt(static_cast<float>(tensor.shape.back()));
    // So that sinks take a good share of the softmax, and some values reach the limit of a clamped SwiGLU.
    if (tensor.name.ends_with(".sinks") || tensor.name.ends_with("gate_up_proj_bias")) deviation = 4;
    if (spec.family == "gpt_oss" && tensor.name.ends_with("down_proj")) deviation /= 8;
    std::bernoulli_distribution dropped(tensor.role == TensorRole::kBlockMatrix ? spec.sparsity : 0);
    std::vector<float> values(TensorInfo{.shape = tensor.shape}.elements());
    for (float& value : values) {
      if (!dropped(random)) value = to_float(to_half(mean + (deviation * normal(random)), spec.dtype), spec.dtype);
    }
    std::vector<std::int64_t> shape = tensor.shape;
    if (shape.size() == 1) shape.push_back(1);
    tensors->set_tensor(tensor.name, shape, std::move(values));
  }
  return tensors;
}

/// What `open_model` returns for the folder that `write_tiny_checkpoint` writes.
inline Model tiny_model(const TinySpec& spec = {}) {
  return {.family = spec.family,
          .plan = tiny_plan(spec),
          .tensors = tiny_tensors(spec),
          .max_positions = spec.max_positions,
          .eos_token_ids = {spec.eos_token_id},
          .bos_token_id = 1};
}

/// Writes `config.json` and `model.safetensors`, with `tensors` in place of the random ones.
inline void write_tiny_checkpoint(const std::filesystem::path& folder, const TinySpec& spec,
                                  const MemoryTensors& tensors) {
  std::filesystem::create_directories(folder);
  write_file(folder / "config.json", tiny_config(spec));
  std::vector<TensorInfo> infos;
  for (const PlannedTensor& tensor : tensors_of(tiny_plan(spec))) {
    infos.push_back({.name = tensor.name, .type = element_type(spec.dtype), .shape = tensor.shape});
  }
  std::filesystem::remove(folder / "model.safetensors");
  SafetensorsWriter writer(folder / "model.safetensors", infos);
  for (const TensorInfo& info : infos) {
    std::vector<Half> values(tensors.values(info.name).size());
    tensors.read_rows(info.name, 0, spec.dtype, values);
    writer.write(info.name, std::as_bytes(std::span(values)));
  }
  writer.finish();
}

inline void write_tiny_checkpoint(const std::filesystem::path& folder, const TinySpec& spec = {}) {
  write_tiny_checkpoint(folder, spec, *tiny_tensors(spec));
}

}  // namespace halfweight::test
