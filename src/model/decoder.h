// The one decoder that every family is a variation of: an embedding, blocks of attention and a feed-forward network,
// each with its norm, a last norm and a head.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "model/plan.h"

namespace halfweight {

/// What some checkpoints have in place of the "model." that begins most names, and what they put before the head's.
struct OtherPrefixes {
  std::string model;
  std::string head;
};

/// Modules as the checkpoint names them. A module's tensors add ".weight" and ".bias". Modules that share an input
/// may share a name too: they are then consecutive rows of one fused tensor. A block's norm with an empty
/// name does not exist.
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
  /// The norms of the two branches' outputs, and the tensor of attention sinks. They are empty if the family has none.
  std::string attention_branch_norm;
  std::string ffn_branch_norm;
  std::string sinks;
  std::string gate = "mlp.gate_proj";
  std::string up = "mlp.up_proj";
  std::string down = "mlp.down_proj";
  std::vector<OtherPrefixes> other_prefixes;
  /// Tensors whose names contain this are constants that some checkpoints store and no model reads.
  std::string ignored = ".rotary_emb.";
};

/// One way in which checkpoints hold a block's experts. Names are within the block.
struct ExpertNames {
  std::string router = "mlp.gate";
  std::string prefix = "mlp.experts.";
  /// With `TensorLayout::kMatrix`, these are modules that follow the prefix, an expert's number and a dot. Otherwise
  /// they are tensors that follow the prefix, and their biases add "_bias".
  std::string gate = "gate_proj";
  std::string up = "up_proj";
  std::string down = "down_proj";
  TensorLayout layout = TensorLayout::kMatrix;
  /// The rows of a fused tensor alternate between gate and up. Otherwise each expert's gate rows come first.
  bool interleaved = false;
};

struct Mixture {
  int experts = 0;
  int chosen = 0;
  int ffn_size = 0;
  ExpertWeighting weighting = ExpertWeighting::kSoftmaxOfChosen;
  /// The router and the experts have biases.
  bool biases = false;
  /// Every way in which the family is saved, the published one first. One of them has `TensorLayout::kMatrix`. A plan
  /// uses the first.
  std::vector<ExpertNames> names;
};

/// What may differ from one block to the next.
struct Layer {
  /// The sliding window, or 0 for none.
  int window = 0;
  RopeId rope = 0;
  bool has_experts = false;
};

/// A longer context than `max_positions`, for which every position must have another RoPE.
struct LongContext {
  int max_positions = 0;
  /// Returns the RoPE, for a context of the given length, that replaces the decoder's first.
  std::function<Rope(int length)> rope;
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
  std::vector<Layer> layers;
  float norm_epsilon = 0;
  /// What every norm adds to its stored weights.
  float norm_weight_offset = 0;
  /// LayerNorm in place of RMSNorm.
  bool layer_norm = false;
  /// Each norm of a block comes after its residual addition, and there is no final norm before the head.
  bool post_norm = false;
  bool final_norm = true;
  std::vector<Rope> ropes = {{}};
  std::optional<LongContext> long_context;
  /// If positions are learned, the row of their table that holds position 0.
  std::optional<int> position_offset;
  Activation activation = Activation::kSwiGlu;
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool ffn_bias = false;
  /// An RMSNorm on q and on k.
  bool head_norms = false;
  /// These have the meanings that they have in `Attention`. An unset `scale_dim` is the head size.
  bool norms_span_heads = false;
  std::optional<float> scale_dim;
  float score_cap = 0;
  float query_growth = 0;
  int query_growth_period = 1;
  /// Factors of the embedding, of each branch as it joins the residual, and of the logits before their cap.
  double embedding_multiplier = 1;
  double residual_multiplier = 1;
  double logit_multiplier = 1;
  float logit_cap = 0;
  /// It describes the layers that have experts.
  Mixture mixture;
  /// The embedding is also the head.
  bool tied_head = false;
  ModuleNames names;
  /// What the user should know about how the config was read.
  std::vector<std::string> notices;
};

/// The full name of the tensor that holds a matrix of an expert. `matrix` is one of the three in `names`.
std::string expert_tensor(const Decoder& decoder, const ExpertNames& names, int layer, int expert,
                          const std::string& matrix);

/// `dtype` must not be `kAuto`.
Plan make_plan(const Decoder& decoder, DType dtype);

}  // namespace halfweight
