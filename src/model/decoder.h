// The one decoder that every family is a variation of: an embedding, blocks of attention and a gated feed-forward
// network that each start with an RMSNorm, a last norm and a head.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "model/plan.h"

namespace halfweight {

/// Modules as the checkpoint names them. A module's tensors add ".weight" and ".bias".
struct ModuleNames {
  std::string embedding = "model.embed_tokens";
  std::string final_norm = "model.norm";
  std::string head = "lm_head";
  /// A block's modules follow this, the block's number and a dot.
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
};

struct Decoder {
  /// The config's `model_type`.
  std::string family;
  int hidden_size = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int ffn_size = 0;
  int vocab_size = 0;
  int max_positions = 0;
  /// An entry for each block: its sliding window, or 0 for none.
  std::vector<int> windows;
  float norm_epsilon = 0;
  Rope rope;
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool ffn_bias = false;
  /// An RMSNorm on each head of q and k.
  bool head_norms = false;
  /// The embedding is also the head.
  bool tied_head = false;
  ModuleNames names;
};

/// `dtype` is not `kAuto`.
Plan make_plan(const Decoder& decoder, DType dtype);

/// The plan of each block of a whole model's plan, with a cache of one layer.
std::vector<Plan> block_plans(const Plan& plan);

enum class TensorRole : std::uint8_t { kEmbedding, kBlockMatrix, kHead, kNorm, kBias };

struct PlannedTensor {
  std::string name;
  std::vector<std::int64_t> shape;
  TensorRole role = TensorRole::kBlockMatrix;
};

/// Every tensor that a plan reads, once each, in the order of first use.
std::vector<PlannedTensor> tensors_of(const Plan& plan);

}  // namespace halfweight
