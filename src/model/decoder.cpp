#include "model/decoder.h"

#include <map>
#include <utility>

#include "base/text.h"
#include "checkpoint/encodings/encodings.h"

namespace halfweight {
namespace {

// Each `add_` method appends matrices or norms to the plan, and returns their index or a struct of their indices.
//
// A residual multiplier m costs a back end nothing, since the plan's residual is the model's divided by m. Branches
// then join it unscaled, and a norm of it gives the same result if its epsilon is divided by m squared.
struct PlanBuilder {
  const Decoder& decoder;
  Plan& plan;
  const ModuleNames& names = decoder.names;
  int hidden = decoder.hidden_size;
  bool projected = decoder.embedding_size != hidden;

  [[nodiscard]] std::string in_layer(int layer, std::string_view module) const {
    return text(names.blocks, layer, ".", module);
  }

  MatrixId add_matrix(PlannedMatrix matrix) {
    plan.matrices.push_back(std::move(matrix));
    return plan.matrices.size() - 1;
  }

  MatrixId add_outer_matrix(const char* name, MatrixRole role, const std::string& module, int rows, int columns,
                            int first_row = 0) {
    const MatrixPart part{.weight = module + ".weight", .rows = rows, .first_row = first_row};
    return add_matrix({.name = name, .role = role, .parts = {part}, .columns = columns});
  }

  // `modules` holds the name and the rows of each part.
  MatrixId add_block_matrix(int layer, const char* name, MatrixRole role,
                            std::initializer_list<std::pair<std::string_view, int>> modules, int columns, bool bias) {
    PlannedMatrix matrix{.name = text("layers.", layer, ".", name), .role = role, .in_block = true, .columns = columns};
    std::map<std::string_view, int> rows_taken;
    for (const auto& [module, rows] : modules) {
      matrix.parts.push_back({.weight = in_layer(layer, module) + ".weight",
                              .bias = bias ? in_layer(layer, module) + ".bias" : "",
                              .rows = rows,
                              .first_row = std::exchange(rows_taken[module], rows_taken[module] + rows)});
    }
    return add_matrix(std::move(matrix));
  }

  // `matrices` holds the names of an expert's parts, each of which has `rows` rows.
  MatrixId add_experts(int layer, const char* name, MatrixRole role, std::initializer_list<std::string> matrices,
                       int rows, int columns) {
    const Mixture& mixture = decoder.mixture;
    const ExpertNames& stored = mixture.names.front();
    const int parts = static_cast<int>(matrices.size());
    PlannedMatrix stack{.name = text("layers.", layer, ".", name),
                        .role = role,
                        .in_block = true,
                        .columns = columns,
                        .experts = mixture.experts};
    for (int expert = 0; expert < mixture.experts; ++expert) {
      for (int index = 0; const std::string& matrix : matrices) {
        MatrixPart part{.weight = expert_tensor(decoder, stored, layer, expert, matrix), .rows = rows};
        part.layout = stored.layout;
        const bool is_fused = stored.layout != TensorLayout::kMatrix;
        if (mixture.biases) part.bias = is_fused ? part.weight + "_bias" : module_of(part.weight) + ".bias";
        if (is_fused) {
          part.first_row = (expert * parts * rows) + (stored.interleaved ? index : index * rows);
          part.row_stride = stored.interleaved ? parts : 1;
        }
        stack.parts.push_back(std::move(part));
        ++index;
      }
    }
    return add_matrix(std::move(stack));
  }

  NormId add_norm(bool present, const std::string& module, int size) {
    const Norm norm{.weight = module + ".weight",
                    .bias = decoder.layer_norm ? module + ".bias" : "",
                    .size = size,
                    .epsilon = decoder.norm_epsilon,
                    .weight_offset = decoder.norm_weight_offset};
    plan.norms.push_back(present ? norm : Norm{});
    return plan.norms.size() - 1;
  }

  NormId add_residual_norm(bool present, const std::string& module, bool replaces_residual = false) {
    const NormId id = add_norm(present, module, hidden);
    Norm& norm = plan.norms[id];
    norm.epsilon = static_cast<float>(norm.epsilon / (decoder.residual_multiplier * decoder.residual_multiplier));
    norm.replaces_residual = present && replaces_residual;
    return id;
  }

  std::optional<NormId> add_branch_norm(int layer, const std::string& module) {
    if (module.empty()) return std::nullopt;
    return add_norm(true, in_layer(layer, module), hidden);
  }

  Embedding add_embedding() {
    const int width = decoder.embedding_size;
    Embedding embedding{add_outer_matrix("embedding", MatrixRole::kEmbedding, names.embedding, plan.vocab_size, width)};
    embedding.scale = static_cast<float>(decoder.embedding_multiplier / decoder.residual_multiplier);
    if (decoder.position_offset) {
      embedding.positions = add_outer_matrix("positions", MatrixRole::kPositions, names.positions,
                                             decoder.max_positions, hidden, *decoder.position_offset);
    }
    if (projected) {
      embedding.projection = add_outer_matrix("project_in", MatrixRole::kProjectIn, names.project_in, hidden, width);
    }
    return embedding;
  }

  // A post-norm runs with whatever reads the residual next: attention takes the norm that ends the block before it, the
  // MLP takes attention's, and the head the last block's.
  Attention add_attention(int layer) {
    const int queries = decoder.heads * decoder.head_dim;
    const int keys = decoder.kv_heads * decoder.head_dim;
    const bool spans = decoder.norms_span_heads;
    const Layer& own = decoder.layers[layer];
    return {.norm = decoder.post_norm
                        ? add_residual_norm(layer > 0, in_layer(layer - 1, names.ffn_norm), true)
                        : add_residual_norm(!names.attention_norm.empty(), in_layer(layer, names.attention_norm)),
            .qkv = add_block_matrix(layer, "qkv", MatrixRole::kQkv,
                                    {{names.query, queries}, {names.key, keys}, {names.value, keys}}, hidden,
                                    decoder.qkv_bias),
            .query_norm =
                add_norm(decoder.head_norms, in_layer(layer, names.query_norm), spans ? queries : decoder.head_dim),
            .key_norm = add_norm(decoder.head_norms, in_layer(layer, names.key_norm), spans ? keys : decoder.head_dim),
            .rope = own.rope,
            .scale_dim = decoder.scale_dim.value_or(static_cast<float>(decoder.head_dim)),
            .window = own.window < decoder.max_positions ? own.window : 0,
            .out = add_block_matrix(layer, "attention_out", MatrixRole::kAttentionOut, {{names.attention_out, hidden}},
                                    queries, decoder.attention_out_bias),
            .branch_norm = add_branch_norm(layer, names.attention_branch_norm),
            .norms_span_heads = spans,
            .score_cap = decoder.score_cap,
            .sinks = names.sinks.empty() ? "" : in_layer(layer, names.sinks),
            .query_growth = decoder.query_growth_period < decoder.max_positions ? decoder.query_growth : 0,
            .query_growth_period = decoder.query_growth_period};
  }

  void add_dense_matrices(int layer, Mlp& mlp) {
    const int ffn = decoder.ffn_size;
    const bool bias = decoder.ffn_bias;
    mlp.up = inputs_of(decoder.activation) == 2
                 ? add_block_matrix(layer, "gate_up", MatrixRole::kGateUp, {{names.gate, ffn}, {names.up, ffn}}, hidden,
                                    bias)
                 : add_block_matrix(layer, "up", MatrixRole::kUp, {{names.up, ffn}}, hidden, bias);
    mlp.down = add_block_matrix(layer, "down", MatrixRole::kDown, {{names.down, hidden}}, ffn, bias);
  }

  void add_mixture(int layer, Mlp& mlp) {
    const Mixture& mixture = decoder.mixture;
    const ExpertNames& stored = mixture.names.front();
    const int ffn = mixture.ffn_size;
    mlp.router = {.matrix = add_block_matrix(layer, "router", MatrixRole::kRouter, {{stored.router, mixture.experts}},
                                             hidden, mixture.biases),
                  .experts = mixture.experts,
                  .chosen = mixture.chosen,
                  .weighting = mixture.weighting};
    plan.matrices[mlp.router->matrix].storage = Format::kDense;
    mlp.up = add_experts(layer, "experts.gate_up", MatrixRole::kExpertsGateUp, {stored.gate, stored.up}, ffn, hidden);
    mlp.down = add_experts(layer, "experts.down", MatrixRole::kExpertsDown, {stored.down}, hidden, ffn);
  }

  Mlp add_mlp(int layer) {
    const std::string& norm = decoder.post_norm ? names.attention_norm : names.ffn_norm;
    Mlp mlp{.norm = add_residual_norm(!norm.empty(), in_layer(layer, norm), decoder.post_norm),
            .activation = decoder.activation};
    if (decoder.layers[layer].has_experts) {
      add_mixture(layer, mlp);
    } else {
      add_dense_matrices(layer, mlp);
    }
    mlp.branch_norm = add_branch_norm(layer, names.ffn_branch_norm);
    return mlp;
  }

  Head add_head() {
    const int width = decoder.embedding_size;
    const int last_layer = static_cast<int>(decoder.layers.size()) - 1;
    Head head{.norm = decoder.post_norm ? add_residual_norm(true, in_layer(last_layer, names.ffn_norm))
                                        : add_residual_norm(decoder.final_norm, names.final_norm),
              .logit_cap = decoder.logit_cap};
    plan.norms[head.norm].weight_scale = static_cast<float>(decoder.logit_multiplier);
    if (projected)
      head.projection = add_outer_matrix("project_out", MatrixRole::kProjectOut, names.project_out, width, hidden);
    const std::string& module = decoder.tied_head ? names.embedding : names.head;
    head.matrix = add_outer_matrix("head", MatrixRole::kHead, module, plan.vocab_size, width);
    if (decoder.tied_head) plan.matrices[head.matrix].tied_to = plan.embedding->table;
    return head;
  }
};

}  // namespace

std::string expert_tensor(const Decoder& decoder, const ExpertNames& names, int layer, int expert,
                          const std::string& matrix) {
  const std::string prefix = decoder.names.blocks + std::to_string(layer) + "." + names.prefix;
  if (names.layout != TensorLayout::kMatrix) return prefix + matrix;
  return prefix + std::to_string(expert) + "." + matrix + ".weight";
}

Plan make_plan(const Decoder& decoder, DType dtype) {
  Plan plan{.dtype = dtype,
            .hidden_size = decoder.hidden_size,
            .heads = decoder.heads,
            .kv_heads = decoder.kv_heads,
            .head_dim = decoder.head_dim,
            .vocab_size = decoder.vocab_size,
            .ropes = decoder.ropes};
  PlanBuilder builder{decoder, plan};
  plan.embedding = builder.add_embedding();
  for (int layer = 0; layer < std::ssize(decoder.layers); ++layer) {
    plan.blocks.push_back({builder.add_attention(layer), builder.add_mlp(layer)});
  }
  plan.head = builder.add_head();
  return plan;
}

}  // namespace halfweight
