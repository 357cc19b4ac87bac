// Qwen3 is Llama with an RMSNorm on each head of q and k.
#include "model/families/families.h"
#include "model/families/settings.h"

namespace halfweight {

Decoder describe_qwen3(const JsonObject& config) {
  Decoder decoder = read_common_settings(config, {.max_positions = 32768, .kv_heads = 32, .head_dim = 128});
  decoder.head_norms = true;
  decoder.qkv_bias = decoder.attention_out_bias = config.find<bool>("attention_bias").value_or(false);
  assign_qwen_windows(config, decoder);
  return decoder;
}

}  // namespace halfweight
