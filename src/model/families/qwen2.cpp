// Qwen2 and Qwen2.5 are Llama with biases on q, k and v.
#include "model/families/families.h"
#include "model/families/settings.h"

namespace halfweight {

Decoder describe_qwen2(const JsonObject& config) {
  Decoder decoder = read_common_settings(config, {.max_positions = 32768, .kv_heads = 32});
  decoder.qkv_bias = true;
  assign_qwen_windows(config, decoder);
  return decoder;
}

}  // namespace halfweight
