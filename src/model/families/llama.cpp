// Llama 2 and 3, and the many models that reuse their architecture.
#include "model/families/families.h"
#include "model/families/settings.h"

namespace halfweight {

Decoder describe_llama(const JsonObject& config) {
  Decoder decoder = read_common_settings(config, {.max_positions = 2048});
  decoder.qkv_bias = decoder.attention_out_bias = config.find<bool>("attention_bias").value_or(false);
  decoder.ffn_bias = config.find<bool>("mlp_bias").value_or(false);

  // Engines disagree on whether `sliding_window` applies to Llama, so a window that would change results is refused.
  const int window = config.is_set("sliding_window") ? read_window(config) : 0;
  if (window > 0 && window < decoder.max_positions) {
    config.refuse("sliding_window", R"(but Llama has no window; remove it, or set "model_type" to "mistral")");
  }
  assign_windows(config, 0, 0, decoder);
  return decoder;
}

}  // namespace halfweight
