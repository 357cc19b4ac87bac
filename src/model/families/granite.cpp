// Granite is Llama with multipliers on the embedding, the scores, the branches and the logits. It also has mixtures.
#include <cmath>

#include "model/families/families.h"
#include "model/families/rope.h"
#include "model/families/settings.h"

namespace halfweight {
namespace {

// The plan holds squares and quotients of the multipliers, which this range keeps well within float32.
double read_multiplier(const JsonObject& config, const std::string& key) {
  const double value = config.positive(key);
  if (value < 1e-6 || value > 1e6) config.refuse(key, "but halfweight takes 1e-6 to 1e6");
  return value;
}

Decoder read_granite(const JsonObject& file) {
  const JsonObject config = file.with_defaults(R"({"max_position_embeddings": 2048, "embedding_multiplier": 1,
      "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1})");
  Decoder decoder = read_common_settings(config);
  read_rope(config, decoder);
  read_attention_bias(config, decoder);
  refuse_window(config, decoder);
  decoder.embedding_multiplier = read_multiplier(config, "embedding_multiplier");
  decoder.scale_dim = static_cast<float>(std::pow(read_multiplier(config, "attention_multiplier"), -2));
  decoder.residual_multiplier = read_multiplier(config, "residual_multiplier");
  decoder.logit_multiplier = 1 / read_multiplier(config, "logits_scaling");
  return decoder;
}

}  // namespace

Decoder describe_granite(const JsonObject& config) {
  Decoder decoder = read_granite(config);
  decoder.ffn_bias = config.find<bool>("mlp_bias").value_or(false);
  return decoder;
}

Decoder describe_granite_moe(const JsonObject& file) {
  const JsonObject config = file.with_defaults(R"({"num_local_experts": 8, "num_experts_per_tok": 2})");
  Decoder decoder = read_granite(config);
  read_mixture(config, "num_local_experts", "intermediate_size", decoder);
  decoder.mixture.names = {{.router = "block_sparse_moe.router.layer",
                            .prefix = "block_sparse_moe.",
                            .gate = "input_linear.weight",
                            .up = "input_linear.weight",
                            .down = "output_linear.weight",
                            .layout = TensorLayout::kExperts},
                           {.router = "block_sparse_moe.router.layer",
                            .prefix = "block_sparse_moe.experts.",
                            .gate = "w1",
                            .up = "w3",
                            .down = "w2"}};
  for (ExpertNames& names : usual_expert_names()) {
    names.router = "block_sparse_moe.router";
    names.prefix = "block_sparse_moe.experts.";
    decoder.mixture.names.push_back(names);
  }
  return decoder;
}

}  // namespace halfweight
