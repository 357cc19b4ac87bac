#include "model/families/settings.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/text.h"

namespace halfweight {
namespace {

constexpr int kMaxHeadDim = 256;
constexpr int kAnyCount = std::numeric_limits<int>::max();

// The rows of a layer's experts are counted in an int. This is over 30 times those of the largest published models.
constexpr std::int64_t kMaxExpertRows = 1 << 27;
// This bounds the names in a plan, which a config alone decides. It is five times the largest published models.
constexpr std::int64_t kMaxModelExperts = 1 << 17;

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
    if (config.is_set(key) && !config.has_default(key)) config.refuse(key, kNotImplemented);
  }
  require_flag(config, "is_causal", true);
}

void require_activation(const JsonObject& config, Activation activation) {
  const bool is_gelu = activation == Activation::kGeGlu;
  const std::string key = is_gelu ? "hidden_activation" : "hidden_act";
  const auto name = config.find<std::string>(key);
  if (name && (is_gelu ? name != "gelu_pytorch_tanh" : name != "silu" && name != "swish")) {
    config.refuse(key, kNotImplemented);
  }
}

void read_heads(const JsonObject& config, Decoder& decoder) {
  decoder.heads = config.integer("num_attention_heads", 1, kMaxHeads);

  const std::string kv_key = "num_key_value_heads";
  decoder.kv_heads = config.integer(kv_key, 1, kMaxHeads, decoder.heads);
  decoder.head_dim = config.integer("head_dim", 0, kAnyCount, decoder.hidden_size / decoder.heads);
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

Decoder read_common_settings(const JsonObject& config, Activation activation) {
  refuse_foreign_settings(config);
  require_activation(config, activation);
  Decoder decoder;
  decoder.activation = activation;
  decoder.hidden_size = decoder.embedding_size = config.integer("hidden_size", 1, kMaxWidth);
  decoder.ffn_size = config.integer("intermediate_size", 1, kMaxWidth);
  decoder.vocab_size = config.integer("vocab_size", 1, kMaxVocabulary);
  decoder.layers.resize(config.integer("num_hidden_layers", 1, kMaxLayers));
  decoder.max_positions = config.integer("max_position_embeddings", 1, kMaxPositions);
  decoder.norm_epsilon = static_cast<float>(config.positive("rms_norm_eps", 1e-6));
  decoder.tied_head = config.find<bool>("tie_word_embeddings").value_or(false);
  read_heads(config, decoder);
  return decoder;
}

void read_attention_bias(const JsonObject& config, Decoder& decoder) {
  decoder.qkv_bias = decoder.attention_out_bias = config.find<bool>("attention_bias").value_or(false);
}

void read_mixture(const JsonObject& config, const std::string& experts_key, const std::string& ffn_key,
                  Decoder& decoder) {
  Mixture& mixture = decoder.mixture;
  mixture.experts = config.integer(experts_key, 1, kMaxExperts);
  mixture.chosen = config.integer("num_experts_per_tok", 1, std::min(mixture.experts, kMaxChosenExperts));
  mixture.ffn_size = config.integer(ffn_key, 1, kMaxWidth);
  if (std::int64_t{mixture.experts} * std::max(2 * mixture.ffn_size, decoder.hidden_size) > kMaxExpertRows) {
    config.refuse(experts_key, text("so a layer's experts have more rows than the limit of ", kMaxExpertRows));
  }
  if (mixture.experts * std::ssize(decoder.layers) > kMaxModelExperts) {
    config.refuse(experts_key, text("so the layers have more experts in all than the limit of ", kMaxModelExperts));
  }
  for (Layer& layer : decoder.layers) layer.has_experts = true;
}

std::vector<ExpertNames> usual_expert_names() {
  return {{}, {.gate = "gate_up_proj", .up = "gate_up_proj", .layout = TensorLayout::kExperts}};
}

int read_window(const JsonObject& config) { return config.integer("sliding_window", 0, kAnyCount, 0); }

std::vector<bool> sliding_layers(const JsonObject& config, const Decoder& decoder,
                                 const std::function<bool(int layer)>& slides) {
  const auto types = config.find<std::vector<std::string>>("layer_types");
  if (types && types->size() != decoder.layers.size()) {
    config.refuse("layer_types", text("but the model has ", decoder.layers.size(), " layers; correct the file"));
  }
  std::vector<bool> sliding;
  for (int layer = 0; layer < std::ssize(decoder.layers); ++layer) {
    sliding.push_back(types ? (*types)[layer] == "sliding_attention" : slides(layer));
    if (types && !sliding.back() && (*types)[layer] != "full_attention") {
      config.refuse("layer_types", text("with ", shown((*types)[layer]), ", ", kNotImplemented));
    }
  }
  return sliding;
}

void assign_windows(const JsonObject& config, int window, Decoder& decoder,
                    const std::function<bool(int layer)>& slides) {
  for (auto layer = decoder.layers.begin(); const bool sliding : sliding_layers(config, decoder, slides)) {
    if (sliding && window == 0 && config.is_set("layer_types")) {
      config.refuse("layer_types", "but no sliding_window is in use; correct the file");
    }
    layer++->window = sliding ? window : 0;
  }
}

void refuse_window(const JsonObject& config, Decoder& decoder) {
  const int window = config.is_set("sliding_window") ? read_window(config) : 0;
  if (window > 0 && window < decoder.max_positions) {
    config.refuse("sliding_window", R"(but this family has no window; remove it, or if the model is a Llama with )"
                                    R"(a window, set "model_type" to "mistral")");
  }
  assign_windows(config, 0, decoder);
}

void assign_qwen_windows(const JsonObject& config, Decoder& decoder) {
  const JsonObject settings = config.with_defaults(R"({"sliding_window": 4096, "max_window_layers": 28})");
  const bool in_use = settings.find<bool>("use_sliding_window").value_or(false);
  const int first = settings.integer("max_window_layers", 0, kAnyCount, 0);
  assign_windows(settings, in_use ? read_window(settings) : 0, decoder, [first](int layer) { return layer >= first; });
}

}  // namespace halfweight
