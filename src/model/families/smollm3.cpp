// SmolLM3 is Llama without RoPE in every fourth layer.
#include "base/text.h"
#include "model/families/families.h"
#include "model/families/rope.h"
#include "model/families/settings.h"

namespace halfweight {

Decoder describe_smollm3(const JsonObject& file) {
  const JsonObject config = file.with_defaults(R"({"max_position_embeddings": 32768, "num_key_value_heads": 4,
      "rope_theta": 2e6, "tie_word_embeddings": true, "no_rope_layers": null})");
  Decoder decoder = read_common_settings(config);
  read_rope(config, decoder);
  read_attention_bias(config, decoder);
  decoder.ffn_bias = config.find<bool>("mlp_bias").value_or(false);

  // Despite its name, this list has a 1 for each layer that does have RoPE.
  const auto listed = config.find<std::vector<std::int64_t>>("no_rope_layers");
  if (listed && listed->size() < decoder.layers.size()) {
    config.refuse("no_rope_layers", text("but the model has ", decoder.layers.size(), " layers; correct the file"));
  }
  const int period = config.integer("no_rope_layer_interval", 1, kMaxLayers, 4);
  const auto lacks_rope = [&](int layer) { return listed ? (*listed)[layer] == 0 : (layer + 1) % period == 0; };
  decoder.ropes.emplace_back();
  for (int layer = 0; layer < std::ssize(decoder.layers); ++layer)
    decoder.layers[layer].rope = lacks_rope(layer) ? 1 : 0;
  assign_windows(config, config.is_set("use_sliding_window") ? read_window(config) : 0, decoder, lacks_rope);
  return decoder;
}

}  // namespace halfweight
