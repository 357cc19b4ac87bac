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

inline constexpr std::array kFamilies = {"llama", "mistral", "qwen2", "qwen3", "opt", "chatglm"};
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
  int ffn_size = 160;
  int vocab_size = 200;
  int max_positions = 512;
  /// The sliding window of every layer, or 0. Llama has none.
  int window = 0;
  bool tied_head = false;
  /// Sets the keys that ask for biases, in the families that have them off by default.
  bool biases = false;
  Token eos_token_id = 2;
  std::uint32_t seed = 1;
  /// More members of the config, such as `"rope_theta": 500`. They replace those of the same name.
  std::string extra_config;
};

/// The members that OPT and ChatGLM spell in their own ways, each with a comma after it.
inline std::string tiny_family_config(const TinySpec& spec) {
  if (spec.family == "opt") return text(R"("ffn_dim": )", spec.ffn_size, ", ");
  if (spec.family != "chatglm") return "";
  return text(std::boolalpha, R"("num_layers": )", spec.layers, R"(, "multi_query_group_num": )", spec.kv_heads,
              R"(, "kv_channels": )", spec.head_dim, R"(, "ffn_hidden_size": )", spec.ffn_size,
              R"(, "padded_vocab_size": )", spec.vocab_size, R"(, "seq_length": )", spec.max_positions,
              R"(, "add_bias_linear": )", spec.biases, R"(, "add_qkv_bias": true, "multi_query_attention": true, )");
}

/// The text of `config.json`.
inline std::string tiny_config(const TinySpec& spec) {
  return text(std::boolalpha, "{", tiny_family_config(spec), R"("model_type": ")", spec.family, R"(", "hidden_size": )",
              spec.hidden_size, R"(, "num_hidden_layers": )", spec.layers, R"(, "num_attention_heads": )", spec.heads,
              R"(, "num_key_value_heads": )", spec.kv_heads, R"(, "head_dim": )", spec.head_dim,
              R"(, "intermediate_size": )", spec.ffn_size, R"(, "vocab_size": )", spec.vocab_size,
              R"(, "max_position_embeddings": )", spec.max_positions, R"(, "sliding_window": )",
              spec.window > 0 && spec.family != "llama" ? text(spec.window) : "null", R"(, "use_sliding_window": )",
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
    const bool is_vector = tensor.shape.size() == 1;
    const std::int64_t columns = is_vector ? 1 : tensor.shape[1];
    const float mean = tensor.role == TensorRole::kNorm ? 1 : 0;
    const float deviation = is_vector ? 0.2F : 1 / std::sqrt(static_cast<float>(columns));
    std::bernoulli_distribution dropped(tensor.role == TensorRole::kBlockMatrix ? spec.sparsity : 0);
    std::vector<float> values(tensor.shape[0] * columns);
    for (float& value : values) {
      if (!dropped(random)) value = to_float(to_half(mean + (deviation * normal(random)), spec.dtype), spec.dtype);
    }
    tensors->set_matrix(tensor.name, columns, std::move(values));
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
