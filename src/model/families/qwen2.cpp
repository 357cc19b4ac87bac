// Qwen2 and Qwen2.5 are Llama with biases on q, k and v.
#include "model/families/families.h"
#include "model/families/rope.h"
#include "model/families/settings.h"

namespace halfweight {

Decoder describe_qwen2(const JsonObject& file) {
  const JsonObject config = file.with_defaults(R"({"max_position_embeddings": 32768, "num_key_value_heads": 32})");
  Decoder decoder = read_common_settings(config);
  read_rope(config, decoder);
  decoder.qkv_bias = true;
  assign_qwen_windows(config, decoder);
  return decoder;
}

}  // namespace halfweight
