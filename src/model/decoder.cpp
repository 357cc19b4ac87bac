#include "model/decoder.h"

#include <map>
#include <span>
#include <utility>

#include "base/text.h"

namespace halfweight {
namespace {

Linear unbiased(const std::string& module, int rows, int columns, int first_row = 0) {
  return {{{.weight = module + ".weight", .rows = rows, .first_row = first_row}}, columns};
}

Norm norm_of(const Decoder& decoder, const std::string& module) {
  return {.weight = module + ".weight",
          .epsilon = decoder.norm_epsilon,
          .bias = decoder.layer_norm ? module + ".bias" : ""};
}

std::string block_prefix(const Decoder& decoder, int layer) { return text(decoder.names.blocks, layer, "."); }

// A post-norm goes with the next operation that reads the stream, so each block takes its predecessor's last.
Norm attention_norm(const Decoder& decoder, int layer) {
  if (!decoder.post_norm) return norm_of(decoder, block_prefix(decoder, layer) + decoder.names.attention_norm);
  if (layer == 0) return {};
  Norm norm = norm_of(decoder, block_prefix(decoder, layer - 1) + decoder.names.ffn_norm);
  norm.replaces_stream = true;
  return norm;
}

Norm ffn_norm(const Decoder& decoder, int layer) {
  const std::string& module = decoder.post_norm ? decoder.names.attention_norm : decoder.names.ffn_norm;
  Norm norm = norm_of(decoder, block_prefix(decoder, layer) + module);
  norm.replaces_stream = decoder.post_norm;
  return norm;
}

Norm last_norm(const Decoder& decoder) {
  const int last_layer = static_cast<int>(decoder.windows.size()) - 1;
  if (decoder.post_norm) return norm_of(decoder, block_prefix(decoder, last_layer) + decoder.names.ffn_norm);
  return decoder.final_norm ? norm_of(decoder, decoder.names.final_norm) : Norm{};
}

void add_block(const Decoder& decoder, int layer, std::vector<Operation>& operations) {
  const ModuleNames& names = decoder.names;
  const std::string prefix = block_prefix(decoder, layer);
  const auto stack = [&](std::initializer_list<std::pair<std::string_view, int>> modules, int columns, bool bias) {
    Linear linear{.columns = columns};
    std::map<std::string_view, int> rows_taken;
    for (const auto& [module, rows] : modules) {
      linear.parts.push_back({.weight = text(prefix, module, ".weight"),
                              .bias = bias ? text(prefix, module, ".bias") : "",
                              .rows = rows,
                              .first_row = rows_taken[module]});
      rows_taken[module] += rows;
    }
    return linear;
  };
  const int hidden = decoder.hidden_size;
  const int queries = decoder.heads * decoder.head_dim;
  const int keys = decoder.kv_heads * decoder.head_dim;
  const int ffn = decoder.ffn_size;

  operations.emplace_back(Attend{
      .norm = attention_norm(decoder, layer),
      .qkv = stack({{names.query, queries}, {names.key, keys}, {names.value, keys}}, hidden, decoder.qkv_bias),
      .query_norm = decoder.head_norms ? norm_of(decoder, prefix + names.query_norm) : Norm{},
      .key_norm = decoder.head_norms ? norm_of(decoder, prefix + names.key_norm) : Norm{},
      .cache_layer = layer,
      .window = decoder.windows[layer],
  });
  operations.emplace_back(Project{stack({{names.attention_out, hidden}}, queries, decoder.attention_out_bias)});
  operations.emplace_back(Gate{
      .norm = ffn_norm(decoder, layer),
      .gate_up = decoder.activation == Activation::kSwiGlu
                     ? stack({{names.gate, ffn}, {names.up, ffn}}, hidden, decoder.ffn_bias)
                     : stack({{names.up, ffn}}, hidden, decoder.ffn_bias),
      .activation = decoder.activation,
  });
  operations.emplace_back(Project{stack({{names.down, hidden}}, ffn, decoder.ffn_bias)});
}

std::span<const Operation> block_operations(const Plan& plan) {
  std::span<const Operation> blocks = plan.operations;
  while (!blocks.empty() && !std::holds_alternative<Attend>(blocks.front())) blocks = blocks.subspan(1);
  while (!blocks.empty() && !std::holds_alternative<Project>(blocks.back())) blocks = blocks.first(blocks.size() - 1);
  return blocks;
}

struct TensorLister {
  const Plan* plan;
  /// Of the operation that is being visited.
  TensorRole matrix_role = TensorRole::kBlockMatrix;
  std::vector<PlannedTensor> tensors;
  std::map<std::string, std::size_t> indexes;

  // A tensor that comes again is tied, or is fused and reaches further.
  void add(const std::string& name, std::vector<std::int64_t> shape, TensorRole role) {
    if (name.empty()) return;
    const auto [index, is_new] = indexes.try_emplace(name, tensors.size());
    if (is_new) tensors.push_back({.name = name, .role = role});
    tensors[index->second].shape = std::move(shape);
  }
  void add(const Norm& norm, int size) {
    add(norm.weight, {size}, TensorRole::kNorm);
    add(norm.bias, {size}, TensorRole::kBias);
  }
  void add(const Linear& linear, TensorRole role) {
    for (const LinearPart& part : linear.parts) {
      add(part.weight, {part.first_row + part.rows, linear.columns}, role);
      add(part.bias, {part.first_row + part.rows}, TensorRole::kBias);
    }
  }

  void operator()(const Embed& embed) {
    add(embed.table, matrix_role);
    add(embed.positions, matrix_role);
  }
  void operator()(const Attend& attend) {
    add(attend.norm, plan->hidden_size);
    add(attend.qkv, matrix_role);
    add(attend.query_norm, plan->head_dim);
    add(attend.key_norm, plan->head_dim);
  }
  void operator()(const Gate& gate) {
    add(gate.norm, plan->hidden_size);
    add(gate.gate_up, matrix_role);
  }
  void operator()(const Project& project) { add(project.linear, matrix_role); }
  void operator()(const Head& head) {
    add(head.norm, plan->hidden_size);
    add(head.linear, matrix_role);
  }
};

}  // namespace

Plan make_plan(const Decoder& decoder, DType dtype) {
  Plan plan{.dtype = dtype,
            .hidden_size = decoder.hidden_size,
            .heads = decoder.heads,
            .kv_heads = decoder.kv_heads,
            .head_dim = decoder.head_dim,
            .cache_layers = static_cast<int>(decoder.windows.size()),
            .vocab_size = decoder.vocab_size,
            .rope = decoder.rope};
  const ModuleNames& names = decoder.names;
  const int hidden = decoder.hidden_size;
  const int width = decoder.embedding_size;
  const bool projected = width != hidden;
  std::vector<Operation>& operations = plan.operations;

  Embed embed{.table = unbiased(names.embedding, decoder.vocab_size, width), .to_branch = projected};
  if (decoder.position_offset) {
    embed.positions = unbiased(names.positions, decoder.max_positions, hidden, *decoder.position_offset);
  }
  operations.emplace_back(std::move(embed));
  if (projected) operations.emplace_back(Project{unbiased(names.project_in, hidden, width)});

  for (int layer = 0; layer < plan.cache_layers; ++layer) add_block(decoder, layer, operations);

  if (projected) {
    operations.emplace_back(Gate{.norm = last_norm(decoder),
                                 .gate_up = unbiased(names.project_out, width, hidden),
                                 .activation = Activation::kNone});
  }
  operations.emplace_back(
      Head{.norm = projected ? Norm{} : last_norm(decoder),
           .linear = unbiased(decoder.tied_head ? names.embedding : names.head, decoder.vocab_size, width),
           .from_branch = projected});
  return plan;
}

std::vector<Plan> block_plans(const Plan& plan) {
  Plan empty = plan;
  empty.operations.clear();
  empty.cache_layers = 1;
  std::vector<Plan> blocks;
  for (Operation operation : block_operations(plan)) {
    if (auto* attend = std::get_if<Attend>(&operation)) {
      attend->cache_layer = 0;
      blocks.push_back(empty);
    }
    blocks.back().operations.push_back(std::move(operation));
  }
  return blocks;
}

TensorRole role_of(const Plan& plan, const Operation& operation) {
  if (std::holds_alternative<Embed>(operation)) return TensorRole::kEmbedding;
  if (std::holds_alternative<Head>(operation)) return TensorRole::kHead;
  const std::span<const Operation> blocks = block_operations(plan);
  const bool in_block = &operation >= blocks.data() && &operation < blocks.data() + blocks.size();
  return in_block ? TensorRole::kBlockMatrix : TensorRole::kProjection;
}

std::vector<PlannedTensor> tensors_of(const Plan& plan) {
  TensorLister lister{.plan = &plan};
  for (const Operation& operation : plan.operations) {
    lister.matrix_role = role_of(plan, operation);
    std::visit(lister, operation);
  }
  return std::move(lister.tensors);
}

}  // namespace halfweight
