// Qwen3 is Llama with an RMSNorm on each head of q and k. Its mixtures may keep some layers dense.
#include <algorithm>

#include "model/families/families.h"
#include "model/families/rope.h"
#include "model/families/settings.h"

namespace halfweight {
namespace {

Decoder read_qwen3(const JsonObject& file) {
  const JsonObject config = file.with_defaults(R"({"max_position_embeddings": 32768})");
  Decoder decoder = read_common_settings(config);
  read_rope(config, decoder);
  read_attention_bias(config, decoder);
  decoder.head_norms = true;
  return decoder;
}

}  // namespace

Decoder describe_qwen3(const JsonObject& file) {
  const JsonObject config = file.with_defaults(R"({"num_key_value_heads": 32, "head_dim": 128})");
  Decoder decoder = read_qwen3(config);
  assign_qwen_windows(config, decoder);
  return decoder;
}

Decoder describe_qwen3_moe(const JsonObject& file) {
  const JsonObject config = file.with_defaults(R"({"num_key_value_heads": 4, "intermediate_size": 6144,
      "sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768})");
  Decoder decoder = read_qwen3(config);
  assign_windows(config, config.is_set("use_sliding_window") ? read_window(config) : 0, decoder);

  // Some releases of transformers save the number of experts under Mixtral's name for it.
  read_mixture(config, config.is_set("num_local_experts") ? "num_local_experts" : "num_experts",
               "moe_intermediate_size", decoder);
  decoder.mixture.names = usual_expert_names();
  if (!config.find<bool>("norm_topk_prob").value_or(false)) decoder.mixture.weighting = ExpertWeighting::kSoftmaxOfAll;
  const int step = config.integer("decoder_sparse_step", 1, kMaxLayers, 1);
  const auto dense = config.find<std::vector<std::int64_t>>("mlp_only_layers").value_or(std::vector<std::int64_t>{});
  for (int layer = 0; layer < std::ssize(decoder.layers); ++layer) {
    decoder.layers[layer].has_experts = (layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0;
  }
  return decoder;
}

}  // namespace halfweight
