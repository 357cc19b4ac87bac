// Gemma 2 (arXiv 2408.00118) has GeGLU, a norm on each side of a branch, a scaled embedding, soft caps, and a sliding
// window in every other layer. Gemma 3 (arXiv 2503.19786) has norms on q and k in place of the cap on scores, and
// windows in five layers of six, which have a RoPE of their own.
#include <cmath>

#include "model/families/families.h"
#include "model/families/rope.h"
#include "model/families/settings.h"

namespace halfweight {
namespace {

float read_cap(const JsonObject& config, const std::string& key) {
  return config.is_set(key) ? static_cast<float>(config.positive(key)) : 0;
}

Decoder read_gemma(const JsonObject& file, const std::function<bool(int layer)>& slides) {
  // The multimodal releases leave out even the sizes that have these values.
  const JsonObject config = file.with_defaults(R"({"hidden_size": 2304, "intermediate_size": 9216,
      "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
      "query_pre_attn_scalar": 256, "sliding_window": 4096, "tie_word_embeddings": true})");
  Decoder decoder = read_common_settings(config, Activation::kGeGlu);
  decoder.names.attention_branch_norm = "post_attention_layernorm";
  decoder.names.ffn_norm = "pre_feedforward_layernorm";
  decoder.names.ffn_branch_norm = "post_feedforward_layernorm";
  decoder.norm_weight_offset = 1;
  decoder.embedding_multiplier = std::sqrt(decoder.hidden_size);
  decoder.scale_dim = static_cast<float>(config.positive("query_pre_attn_scalar"));
  decoder.logit_cap = read_cap(config, "final_logit_softcapping");
  read_attention_bias(config, decoder);
  assign_windows(config, read_window(config), decoder, slides);
  return decoder;
}

}  // namespace

Decoder describe_gemma2(const JsonObject& file) {
  const JsonObject config = file.with_defaults(R"({"vocab_size": 256000, "max_position_embeddings": 8192,
      "attn_logit_softcapping": 50, "final_logit_softcapping": 30})");
  Decoder decoder = read_gemma(config, [](int layer) { return layer % 2 == 0; });
  read_rope(config, decoder);
  decoder.score_cap = read_cap(config, "attn_logit_softcapping");
  return decoder;
}

Decoder describe_gemma3(const JsonObject& file) {
  const JsonObject config = file.with_defaults(R"({"vocab_size": 262208, "max_position_embeddings": 131072,
      "final_logit_softcapping": null, "rope_theta": 1e6, "rope_local_base_freq": 1e4})");
  const int period = config.integer("sliding_window_pattern", 1, kMaxLayers, 6);
  const auto slides = [period](int layer) { return (layer + 1) % period != 0; };
  Decoder decoder = read_gemma(config, slides);
  decoder.head_norms = true;
  read_rope_of_each_layer_type(config, "rope_local_base_freq", decoder);
  for (auto layer = decoder.layers.begin(); const bool sliding : sliding_layers(config, decoder, slides)) {
    layer++->rope = sliding ? 1 : 0;
  }
  return decoder;
}

}  // namespace halfweight
