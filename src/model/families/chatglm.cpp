// ChatGLM2 is Qwen2's block with fused matrices, and with RoPE on adjacent pairs in the first half of each head.
#include "model/families/families.h"
#include "model/families/rope.h"
#include "model/families/settings.h"

namespace halfweight {
namespace {

ModuleNames chatglm_names() {
  const std::string qkv = "self_attention.query_key_value";
  const std::string gate_up = "mlp.dense_h_to_4h";
  return {.embedding = "transformer.embedding.word_embeddings",
          .final_norm = "transformer.encoder.final_layernorm",
          .head = "transformer.output_layer",
          .blocks = "transformer.encoder.layers.",
          .query = qkv,
          .key = qkv,
          .value = qkv,
          .attention_out = "self_attention.dense",
          .gate = gate_up,
          .up = gate_up,
          .down = "mlp.dense_4h_to_h",
          .ignored = "rotary_pos_emb.inv_freq"};
}

void refuse_other_variants(const JsonObject& config) {
  if (config.contains("position_encoding_2d")) {
    config.refuse("position_encoding_2d", "so this is the first ChatGLM, which halfweight does not run; use ChatGLM2");
  }
  if (config.find<std::int64_t>("quantization_bit").value_or(0) != 0) {
    config.refuse("quantization_bit", "so the weights are quantized; use the model's unquantized release");
  }
  if (config.is_set("pre_seq_len")) config.refuse("pre_seq_len", kNotImplemented);
  // `rope_ratio` divides the positions in ChatGLM2-32K but multiplies the base in later models, and nothing says which.
  if (config.positive("rope_ratio", 1) != 1) config.refuse("rope_ratio", kNotImplemented);
  // Without multi-query attention, the fused matrix interleaves q, k and v head by head.
  if (!config.is_set("multi_query_attention")) config.refuse("multi_query_attention", kNotImplemented);
  require_flag(config, "rmsnorm", true);
  require_flag(config, "apply_residual_connection_post_layernorm", false);
}

}  // namespace

Decoder describe_chatglm(const JsonObject& config) {
  refuse_other_variants(config);
  Decoder decoder;
  decoder.names = chatglm_names();
  decoder.hidden_size = decoder.embedding_size = config.integer("hidden_size", 1, kMaxWidth);
  decoder.ffn_size = config.integer("ffn_hidden_size", 1, kMaxWidth);
  decoder.vocab_size = config.integer("padded_vocab_size", 1, kMaxVocabulary);
  decoder.layers.resize(config.integer("num_layers", 1, kMaxLayers));
  decoder.max_positions = config.integer("seq_length", 1, kMaxPositions, 2048);
  decoder.heads = config.integer("num_attention_heads", 1, kMaxHeads);
  decoder.kv_heads = config.integer("multi_query_group_num", 1, kMaxHeads, 1);
  decoder.head_dim = config.integer("kv_channels", 1, kMaxWidth, 128);
  check_heads(config, "multi_query_group_num", "kv_channels", decoder);
  if (decoder.head_dim % 4 != 0) config.refuse("kv_channels", "but half of a head must be pairs; correct the file");

  decoder.ropes.front() = {.frequencies = rope_frequencies(kDefaultRopeBase, decoder.head_dim / 2), .adjacent = true};
  decoder.norm_epsilon = static_cast<float>(config.positive("layernorm_epsilon", 1e-5));
  decoder.final_norm = config.find<bool>("post_layer_norm").value_or(true);
  decoder.attention_out_bias = decoder.ffn_bias = config.is_set("add_bias_linear");
  decoder.qkv_bias = decoder.ffn_bias || config.is_set("add_qkv_bias");
  return decoder;
}

}  // namespace halfweight
