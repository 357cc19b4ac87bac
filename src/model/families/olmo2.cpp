// OLMo 2 (arXiv 2501.00656) normalizes a branch's output in place of its input, and q and k over all their heads.
#include "model/families/families.h"
#include "model/families/rope.h"
#include "model/families/settings.h"

namespace halfweight {

Decoder describe_olmo2(const JsonObject& file) {
  const JsonObject config = file.with_defaults(R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5})");
  Decoder decoder = read_common_settings(config);
  ModuleNames& names = decoder.names;
  names.attention_norm = names.ffn_norm = "";
  names.attention_branch_norm = "post_attention_layernorm";
  names.ffn_branch_norm = "post_feedforward_layernorm";
  decoder.head_norms = decoder.norms_span_heads = true;
  read_rope(config, decoder);
  read_attention_bias(config, decoder);
  refuse_window(config, decoder);
  return decoder;
}

}  // namespace halfweight
