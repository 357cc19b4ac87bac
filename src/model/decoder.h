// The one decoder that every family is a variation of: an embedding, blocks of attention and a feed-forward network,
// each with its norm, a last norm and a head.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/plan.h"

namespace halfweight {

/// Modules as the checkpoint names them. A module's tensors add ".weight" and ".bias". Modules that share an input
/// may share a name too: they are then consecutive rows of one fused tensor.
struct ModuleNames {
  std::string embedding = "model.embed_tokens";
  std::string positions;
  std::string project_in;
  std::string project_out;
  std::string final_norm = "model.norm";
  std::string head = "lm_head";
  /// The full name of a block's module is this prefix, the block's number, a dot, and one of the names below.
  std::string blocks = "model.layers.";
  std::string attention_norm = "input_layernorm";
  std::string query = "self_attn.q_proj";
  std::string key = "self_attn.k_proj";
  std::string value = "self_attn.v_proj";
  std::string query_norm = "self_attn.q_norm";
  std::string key_norm = "self_attn.k_norm";
  std::string attention_out = "self_attn.o_proj";
  std::string ffn_norm = "post_attention_layernorm";
  std::string gate = "mlp.gate_proj";
  std::string up = "mlp.up_proj";
  std::string down = "mlp.down_proj";
  /// A prefix of the names above that some checkpoints leave out.
  std::string optional_prefix;
  /// Tensors whose names contain this are constants that some checkpoints store and no model reads.
  std::string ignored = ".rotary_emb.";
};

struct Decoder {
  /// The config's `model_type`.
  std::string family;
  int hidden_size = 0;
  /// The width of the embedding and the head. If it is not `hidden_size`, a projection leads to and from the blocks.
  int embedding_size = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int ffn_size = 0;
  int vocab_size = 0;
  int max_positions = 0;
  /// An entry for each block: its sliding window, or 0 for none.
  std::vector<int> windows;
  float norm_epsilon = 0;
  /// LayerNorm in place of RMSNorm.
  bool layer_norm = false;
  /// Each norm of a block comes after its residual addition, and there is no final norm before the head.
  bool post_norm = false;
  bool final_norm = true;
  Rope rope;
  /// If positions are learned, the row of their table that holds position 0.
  std::optional<int> position_offset;
  Activation activation = Activation::kSwiGlu;
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool ffn_bias = false;
  /// An RMSNorm on each head of q and k.
  bool head_norms = false;
  /// The embedding is also the head.
  bool tied_head = false;
  ModuleNames names;
  /// What the user should know about how the config was read.
  std::vector<std::string> notices;
};

/// `dtype` must not be `kAuto`.
Plan make_plan(const Decoder& decoder, DType dtype);

}  // namespace halfweight
