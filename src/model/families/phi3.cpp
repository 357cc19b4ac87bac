// Phi-3 and Phi-4 are Mistral with fused matrices. Their RoPE may be LongRoPE, and may turn only part of a head.
#include "model/families/families.h"
#include "model/families/rope.h"
#include "model/families/settings.h"

namespace halfweight {

Decoder describe_phi3(const JsonObject& file) {
  const JsonObject config = file.with_defaults(R"({"max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
      "original_max_position_embeddings": 4096, "partial_rotary_factor": 1})");
  Decoder decoder = read_common_settings(config);
  ModuleNames& names = decoder.names;
  names.query = names.key = names.value = "self_attn.qkv_proj";
  names.gate = names.up = "mlp.gate_up_proj";
  read_rope(config, decoder);
  assign_windows(config, read_window(config), decoder);
  return decoder;
}

}  // namespace halfweight
