// Llama 2 and 3, and the many models that reuse their architecture.
#include "model/families/families.h"
#include "model/families/rope.h"
#include "model/families/settings.h"

namespace halfweight {

Decoder describe_llama(const JsonObject& file) {
  const JsonObject config = file.with_defaults(R"({"max_position_embeddings": 2048})");
  Decoder decoder = read_common_settings(config);
  read_rope(config, decoder);
  read_attention_bias(config, decoder);
  decoder.ffn_bias = config.find<bool>("mlp_bias").value_or(false);
  refuse_window(config, decoder);
  return decoder;
}

}  // namespace halfweight
