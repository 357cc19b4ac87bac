// gpt-oss (arXiv 2508.10925) is a mixture with biases throughout, a clamped SwiGLU, attention sinks, and a short
// sliding window in every other layer.
#include <utility>

#include "model/families/families.h"
#include "model/families/rope.h"
#include "model/families/settings.h"

namespace halfweight {

Decoder describe_gpt_oss(const JsonObject& file) {
  const JsonObject config = file.with_defaults(R"({"max_position_embeddings": 131072, "num_key_value_heads": 8,
      "head_dim": 64, "rms_norm_eps": 1e-5, "attention_bias": true, "sliding_window": 128, "num_local_experts": 128,
      "num_experts_per_tok": 4, "rope_theta": 150000, "rope_parameters": {"rope_type": "yarn", "factor": 32,
      "truncate": false, "original_max_position_embeddings": 4096}})");
  for (const auto& [key, value] :
       {std::pair{"swiglu_limit", kClampedSwiGluLimit}, std::pair{"swiglu_alpha", kClampedSwiGluSlope}}) {
    if (static_cast<float>(config.positive(key, value)) != value) config.refuse(key, kNotImplemented);
  }
  Decoder decoder = read_common_settings(config, Activation::kClampedSwiGlu);
  decoder.names.sinks = "self_attn.sinks";
  read_rope(config, decoder);
  read_attention_bias(config, decoder);
  assign_windows(config, read_window(config), decoder, [](int layer) { return layer % 2 == 0; });
  read_mixture(config, "num_local_experts", "intermediate_size", decoder);
  decoder.mixture.biases = true;
  decoder.mixture.names = {{.router = "mlp.router",
                            .gate = "gate_up_proj",
                            .up = "gate_up_proj",
                            .layout = TensorLayout::kExpertsTransposed,
                            .interleaved = true},
                           {.router = "mlp.router"}};
  return decoder;
}

}  // namespace halfweight
