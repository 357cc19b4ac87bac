#include "model/decoder.h"

#include <map>
#include <utility>

#include "base/text.h"

namespace halfweight {
namespace {

// Each `add_` method appends matrices or norms to the plan, and returns their index or a struct of their indices.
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

  NormId add_norm(bool present, const std::string& module, int size, bool replaces_residual = false) {
    const std::string bias = decoder.layer_norm ? module + ".bias" : "";
    plan.norms.push_back(present ? Norm{module + ".weight", bias, size, decoder.norm_epsilon, replaces_residual}
                                 : Norm{});
    return plan.norms.size() - 1;
  }

  Embedding add_embedding() {
    const int width = decoder.embedding_size;
    Embedding embedding{add_outer_matrix("embedding", MatrixRole::kEmbedding, names.embedding, plan.vocab_size, width)};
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
    return {.norm = decoder.post_norm ? add_norm(layer > 0, in_layer(layer - 1, names.ffn_norm), hidden, true)
                                      : add_norm(true, in_layer(layer, names.attention_norm), hidden),
            .qkv = add_block_matrix(layer, "qkv", MatrixRole::kQkv,
                                    {{names.query, queries}, {names.key, keys}, {names.value, keys}}, hidden,
                                    decoder.qkv_bias),
            .query_norm = add_norm(decoder.head_norms, in_layer(layer, names.query_norm), decoder.head_dim),
            .key_norm = add_norm(decoder.head_norms, in_layer(layer, names.key_norm), decoder.head_dim),
            .scale_dim = static_cast<float>(decoder.head_dim),
            .window = decoder.windows[layer],
            .out = add_block_matrix(layer, "attention_out", MatrixRole::kAttentionOut, {{names.attention_out, hidden}},
                                    queries, decoder.attention_out_bias)};
  }

  Mlp add_mlp(int layer) {
    const int ffn = decoder.ffn_size;
    const bool bias = decoder.ffn_bias;
    const std::string norm = in_layer(layer, decoder.post_norm ? names.attention_norm : names.ffn_norm);
    return {.norm = add_norm(true, norm, hidden, decoder.post_norm),
            .up = inputs_of(decoder.activation) == 2
                      ? add_block_matrix(layer, "gate_up", MatrixRole::kGateUp, {{names.gate, ffn}, {names.up, ffn}},
                                         hidden, bias)
                      : add_block_matrix(layer, "up", MatrixRole::kUp, {{names.up, ffn}}, hidden, bias),
            .activation = decoder.activation,
            .down = add_block_matrix(layer, "down", MatrixRole::kDown, {{names.down, hidden}}, ffn, bias)};
  }

  Head add_head() {
    const int width = decoder.embedding_size;
    const int last_layer = static_cast<int>(decoder.windows.size()) - 1;
    Head head{decoder.post_norm ? add_norm(true, in_layer(last_layer, names.ffn_norm), hidden)
                                : add_norm(decoder.final_norm, names.final_norm, hidden)};
    if (projected)
      head.projection = add_outer_matrix("project_out", MatrixRole::kProjectOut, names.project_out, width, hidden);
    const std::string& module = decoder.tied_head ? names.embedding : names.head;
    head.matrix = add_outer_matrix("head", MatrixRole::kHead, module, plan.vocab_size, width);
    if (decoder.tied_head) plan.matrices[head.matrix].tied_to = plan.embedding->table;
    return head;
  }
};

}  // namespace

Plan make_plan(const Decoder& decoder, DType dtype) {
  Plan plan{.dtype = dtype,
            .hidden_size = decoder.hidden_size,
            .heads = decoder.heads,
            .kv_heads = decoder.kv_heads,
            .head_dim = decoder.head_dim,
            .vocab_size = decoder.vocab_size,
            .ropes = {decoder.rope}};
  PlanBuilder builder{decoder, plan};
  plan.embedding = builder.add_embedding();
  for (int layer = 0; layer < std::ssize(decoder.windows); ++layer) {
    plan.blocks.push_back({builder.add_attention(layer), builder.add_mlp(layer)});
  }
  plan.head = builder.add_head();
  return plan;
}

}  // namespace halfweight
