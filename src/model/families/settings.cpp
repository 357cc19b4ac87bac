#include "model/families/settings.h"

#include <array>
#include <limits>

#include "base/text.h"
#include "model/families/rope.h"

namespace halfweight {
namespace {

constexpr int kMaxHeadDim = 256;
constexpr int kAnyCount = std::numeric_limits<int>::max();

constexpr int kDefaultWindow = 4096;
constexpr int kDefaultFullAttentionLayers = 28;

// Settings of related architectures and of forks, which some checkpoints carry under one of our model types.
constexpr auto kForeignSettings = std::to_array({
    "alibi",
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "dual_chunk_attention_config",
    "embedding_multiplier",
    "final_logit_softcapping",
    "llama_4_scaling",
    "logit_scale",
    "logits_scaling",
    "no_rope_layers",
    "per_layer_config",
    "query_pre_attn_scalar",
    "residual_multiplier",
    "rope_interleaved",
    "use_bidirectional_attention",
});

void refuse_foreign_settings(const JsonObject& config) {
  for (const char* key : kForeignSettings) {
    if (config.is_set(key)) config.refuse(key, kNotImplemented);
  }
  require_flag(config, "is_causal", true);
  const std::string activation = config.find<std::string>("hidden_act").value_or("silu");
  if (activation != "silu" && activation != "swish") config.refuse("hidden_act", kNotImplemented);
}

void read_heads(const JsonObject& config, const FamilyDefaults& defaults, Decoder& decoder) {
  decoder.heads = config.integer("num_attention_heads", 1, kMaxHeads);

  const std::string kv_key = "num_key_value_heads";
  const int kv_fallback = config.contains(kv_key) ? decoder.heads : defaults.kv_heads.value_or(decoder.heads);
  decoder.kv_heads = config.integer(kv_key, 1, kMaxHeads, kv_fallback);
  decoder.head_dim =
      config.integer("head_dim", 0, kAnyCount, defaults.head_dim.value_or(decoder.hidden_size / decoder.heads));
  check_heads(config, kv_key, "head_dim", decoder);
}

}  // namespace

void require_flag(const JsonObject& config, const std::string& key, bool value) {
  if (config.find<bool>(key).value_or(value) != value) config.refuse(key, kNotImplemented);
}

void check_heads(const JsonObject& config, const std::string& kv_heads_key, const std::string& head_dim_key,
                 const Decoder& decoder) {
  if (decoder.heads % decoder.kv_heads != 0) {
    config.refuse(kv_heads_key, text("but it must divide the ", decoder.heads, " attention heads; correct the file"));
  }
  if (decoder.head_dim == 0 || decoder.head_dim > kMaxHeadDim || decoder.head_dim % 2 != 0) {
    config.refuse(head_dim_key, text("so a head has ", decoder.head_dim,
                                     " channels; halfweight takes any even number up to ", kMaxHeadDim));
  }
}

Decoder read_common_settings(const JsonObject& config, const FamilyDefaults& defaults) {
  refuse_foreign_settings(config);
  Decoder decoder;
  decoder.hidden_size = decoder.embedding_size = config.integer("hidden_size", 1, kMaxWidth);
  decoder.ffn_size = config.integer("intermediate_size", 1, kMaxWidth);
  decoder.vocab_size = config.integer("vocab_size", 1, kMaxVocabulary);
  decoder.windows.resize(config.integer("num_hidden_layers", 1, kMaxLayers));
  decoder.max_positions = config.integer("max_position_embeddings", 1, kMaxPositions, defaults.max_positions);
  decoder.norm_epsilon = static_cast<float>(config.positive("rms_norm_eps", 1e-6));
  decoder.tied_head = config.find<bool>("tie_word_embeddings").value_or(false);
  read_heads(config, defaults, decoder);
  read_rope(config, decoder);
  return decoder;
}

int read_window(const JsonObject& config) {
  return config.contains("sliding_window") ? config.integer("sliding_window", 0, kAnyCount, 0) : kDefaultWindow;
}

void assign_windows(const JsonObject& config, int window, int first_sliding, Decoder& decoder) {
  const auto types = config.find<std::vector<std::string>>("layer_types");
  if (types && types->size() != decoder.windows.size()) {
    config.refuse("layer_types", text("but the model has ", decoder.windows.size(), " layers; correct the file"));
  }
  for (int layer = 0; layer < std::ssize(decoder.windows); ++layer) {
    const bool sliding = types ? (*types)[layer] == "sliding_attention" : layer >= first_sliding;
    if (types && !sliding && (*types)[layer] != "full_attention") {
      config.refuse("layer_types", text("with ", shown((*types)[layer]), ", ", kNotImplemented));
    }
    if (types && sliding && window == 0) {
      config.refuse("layer_types", "but no sliding_window is in use; correct the file");
    }
    decoder.windows[layer] = sliding ? window : 0;
  }
}

void assign_qwen_windows(const JsonObject& config, Decoder& decoder) {
  const bool in_use = config.find<bool>("use_sliding_window").value_or(false);
  assign_windows(config, in_use ? read_window(config) : 0,
                 config.integer("max_window_layers", 0, kAnyCount, kDefaultFullAttentionLayers), decoder);
}

}  // namespace halfweight
