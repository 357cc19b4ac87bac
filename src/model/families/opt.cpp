// OPT (Zhang et al., arXiv 2205.01068): LayerNorm, ReLU, biases and learned positions. The 350M model is post-norm, and
// its embedding is narrower than its blocks.
#include "base/text.h"
#include "model/families/families.h"
#include "model/families/settings.h"

namespace halfweight {
namespace {

// The table of positions starts with rows that training kept for padding.
constexpr int kPositionOffset = 2;

ModuleNames opt_names() {
  return {.embedding = "model.decoder.embed_tokens",
          .positions = "model.decoder.embed_positions",
          .project_in = "model.decoder.project_in",
          .project_out = "model.decoder.project_out",
          .final_norm = "model.decoder.final_layer_norm",
          .blocks = "model.decoder.layers.",
          .attention_norm = "self_attn_layer_norm",
          .attention_out = "self_attn.out_proj",
          .ffn_norm = "final_layer_norm",
          .up = "fc1",
          .down = "fc2",
          // A base model, OPTModel, is saved without the prefix.
          .other_prefixes = {{}},
          .ignored = "decoder.version"};
}

}  // namespace

Decoder describe_opt(const JsonObject& config) {
  require_flag(config, "layer_norm_elementwise_affine", true);
  if (config.find<std::string>("activation_function").value_or("relu") != "relu") {
    config.refuse("activation_function", kNotImplemented);
  }

  Decoder decoder;
  decoder.names = opt_names();
  decoder.hidden_size = config.integer("hidden_size", 1, kMaxWidth);
  decoder.embedding_size = config.integer("word_embed_proj_dim", 1, kMaxWidth, decoder.hidden_size);
  decoder.ffn_size = config.integer("ffn_dim", 1, kMaxWidth);
  decoder.vocab_size = config.integer("vocab_size", 1, kMaxVocabulary);
  decoder.layers.resize(config.integer("num_hidden_layers", 1, kMaxLayers));
  decoder.max_positions = config.integer("max_position_embeddings", 1, kMaxPositions, 2048);
  decoder.heads = decoder.kv_heads = config.integer("num_attention_heads", 1, kMaxHeads);
  if (decoder.hidden_size % decoder.heads != 0) {
    config.refuse("num_attention_heads",
                  text("but it must divide the hidden size of ", decoder.hidden_size, "; correct the file"));
  }
  decoder.head_dim = decoder.hidden_size / decoder.heads;
  check_heads(config, "num_attention_heads", "num_attention_heads", decoder);

  decoder.position_offset = kPositionOffset;
  decoder.activation = Activation::kRelu;
  decoder.layer_norm = true;
  decoder.norm_epsilon = 1e-5F;
  decoder.post_norm = !config.find<bool>("do_layer_norm_before").value_or(true);
  decoder.final_norm = !config.is_set("_remove_final_layer_norm");
  decoder.qkv_bias = decoder.attention_out_bias = decoder.ffn_bias = config.find<bool>("enable_bias").value_or(true);
  decoder.tied_head = config.find<bool>("tie_word_embeddings").value_or(true);
  return decoder;
}

}  // namespace halfweight
