// Mistral is Llama without biases, and with a sliding window unless the config sets it to null.
#include "model/families/families.h"
#include "model/families/settings.h"

namespace halfweight {

Decoder describe_mistral(const JsonObject& config) {
  Decoder decoder = read_common_settings(config, {.max_positions = 131072, .kv_heads = 8});
  assign_windows(config, read_window(config), 0, decoder);
  return decoder;
}

}  // namespace halfweight
