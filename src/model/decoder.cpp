#include "model/decoder.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace halfweight {
namespace {

void add_block(const Decoder& decoder, int layer, std::vector<Operation>& operations) {
  const ModuleNames& names = decoder.names;
  const std::string prefix = text(names.blocks, layer, ".");
  const auto norm = [&](const std::string& module) { return Norm{prefix + module + ".weight", decoder.norm_epsilon}; };
  const auto part = [&](const std::string& module, int rows, bool bias) {
    return LinearPart{prefix + module + ".weight", bias ? prefix + module + ".bias" : "", rows};
  };
  const int hidden = decoder.hidden_size;
  const int queries = decoder.heads * decoder.head_dim;
  const int keys = decoder.kv_heads * decoder.head_dim;
  const int ffn = decoder.ffn_size;

  operations.emplace_back(Attend{
      .norm = norm(names.attention_norm),
      .qkv = {{part(names.query, queries, decoder.qkv_bias), part(names.key, keys, decoder.qkv_bias),
               part(names.value, keys, decoder.qkv_bias)},
              hidden},
      .query_norm = decoder.head_norms ? norm(names.query_norm) : Norm{},
      .key_norm = decoder.head_norms ? norm(names.key_norm) : Norm{},
      .cache_layer = layer,
      .window = decoder.windows[layer],
  });
  operations.emplace_back(Project{{{part(names.attention_out, hidden, decoder.attention_out_bias)}, queries}});
  operations.emplace_back(Gate{
      .norm = norm(names.ffn_norm),
      .gate_up = {{part(names.gate, ffn, decoder.ffn_bias), part(names.up, ffn, decoder.ffn_bias)}, hidden},
  });
  operations.emplace_back(Project{{{part(names.down, hidden, decoder.ffn_bias)}, ffn}});
}

struct TensorLister {
  const Plan* plan;
  std::vector<PlannedTensor> tensors;

  void add(const Norm& norm, int size) {
    if (!norm.weight.empty()) tensors.push_back({norm.weight, {size}, TensorRole::kNorm});
  }
  void add(const Linear& linear, TensorRole role) {
    for (const LinearPart& part : linear.parts) {
      tensors.push_back({part.weight, {part.rows, linear.columns}, role});
      if (!part.bias.empty()) tensors.push_back({part.bias, {part.rows}, TensorRole::kBias});
    }
  }

  void operator()(const Embed& embed) { add(embed.table, TensorRole::kEmbedding); }
  void operator()(const Attend& attend) {
    add(attend.norm, plan->hidden_size);
    add(attend.qkv, TensorRole::kBlockMatrix);
    add(attend.query_norm, plan->head_dim);
    add(attend.key_norm, plan->head_dim);
  }
  void operator()(const Gate& gate) {
    add(gate.norm, plan->hidden_size);
    add(gate.gate_up, TensorRole::kBlockMatrix);
  }
  void operator()(const Project& project) { add(project.linear, TensorRole::kBlockMatrix); }
  void operator()(const Head& head) {
    add(head.norm, plan->hidden_size);
    const bool tied = std::ranges::count(tensors, head.linear.parts.front().weight, &PlannedTensor::name) > 0;
    if (!tied) add(head.linear, TensorRole::kHead);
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
  const auto table = [&](const std::string& module) {
    return Linear{{{.weight = module + ".weight", .rows = decoder.vocab_size}}, decoder.hidden_size};
  };
  plan.operations.emplace_back(Embed{table(names.embedding)});
  for (int layer = 0; layer < plan.cache_layers; ++layer) add_block(decoder, layer, plan.operations);
  plan.operations.emplace_back(Head{.norm = {names.final_norm + ".weight", decoder.norm_epsilon},
                                    .linear = table(decoder.tied_head ? names.embedding : names.head)});
  return plan;
}

std::vector<Plan> block_plans(const Plan& plan) {
  Plan empty = plan;
  empty.operations.clear();
  empty.cache_layers = 1;
  std::vector<Plan> blocks;
  for (Operation operation : plan.operations) {
    if (std::holds_alternative<Embed>(operation) || std::holds_alternative<Head>(operation)) continue;
    if (auto* attend = std::get_if<Attend>(&operation)) {
      attend->cache_layer = 0;
      blocks.push_back(empty);
    }
    blocks.back().operations.push_back(std::move(operation));
  }
  return blocks;
}

std::vector<PlannedTensor> tensors_of(const Plan& plan) {
  TensorLister lister{.plan = &plan};
  for (const Operation& operation : plan.operations) std::visit(lister, operation);
  return std::move(lister.tensors);
}

}  // namespace halfweight
