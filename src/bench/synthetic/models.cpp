#include "bench/synthetic/models.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <sstream>

#include "base/text.h"
#include "bench/synthetic/tensors.h"
#include "engine/validation.h"
#include "model/families/families.h"
#include "model/model.h"

namespace halfweight {
namespace {

constexpr int kMaxMatrixSide = 1 << 20;
constexpr float kMixtureEmbeddingScale = 1024;
constexpr std::array<std::string_view, 5> kMaskNames{"wanda", "independent", "2:4", "patchy", "tiny"};

struct Preset {
  std::string_view name;
  std::string_view family;
  int hidden_size, layers, heads, kv_heads, head_dim, ffn_size, vocab_size, max_positions;
  double rope_base;
  DType dtype = DType::kBFloat16;
  bool tied_head = false;
  /// With experts, `ffn_size` is the width of one.
  int experts = 0, chosen = 0;
  int window = 0;
};

// RoPE scaling is left out: it changes a table of constants, not the work of a step.
constexpr auto kPresets = std::to_array<Preset>({
    {"llama-2-7b", "llama", 4096, 32, 32, 32, 128, 11008, 32000, 4096, 1e4, DType::kFloat16},
    {"llama-3.1-8b", "llama", 4096, 32, 32, 8, 128, 14336, 128256, 131072, 5e5},
    {"llama-3.1-70b", "llama", 8192, 80, 64, 8, 128, 28672, 128256, 131072, 5e5},
    {"llama-3.2-1b", "llama", 2048, 16, 32, 8, 64, 8192, 128256, 131072, 5e5, DType::kBFloat16, true},
    {"mistral-7b", "mistral", 4096, 32, 32, 8, 128, 14336, 32768, 32768, 1e6},
    {"qwen2.5-7b", "qwen2", 3584, 28, 28, 4, 128, 18944, 152064, 32768, 1e6},
    {"qwen3-8b", "qwen3", 4096, 36, 32, 8, 128, 12288, 151936, 40960, 1e6},
    {"qwen3-30b-a3b", "qwen3_moe", 2048, 48, 32, 4, 128, 768, 151936, 40960, 1e6, DType::kBFloat16, false, 128, 8},
    {"gemma-3-12b", "gemma3_text", 3840, 48, 16, 8, 256, 15360, 262208, 131072, 1e6, DType::kBFloat16, true, 0, 0,
     1024},
    {"opt-6.7b", "opt", 4096, 32, 32, 32, 128, 16384, 50272, 2048, 0, DType::kFloat16, true},
    {"opt-30b", "opt", 7168, 48, 56, 56, 128, 28672, 50272, 2048, 0, DType::kFloat16, true},
    {"opt-66b", "opt", 9216, 64, 72, 72, 128, 36864, 50272, 2048, 0, DType::kFloat16, true},
    {"chatglm2-6b", "chatglm", 4096, 28, 32, 2, 128, 13696, 65024, 32768, 1e4, DType::kFloat16},
});

const Preset& named_preset(const std::string& name) {
  const auto* preset = std::ranges::find(kPresets, name, &Preset::name);
  if (preset != kPresets.end()) return *preset;
  std::string known;
  for (const Preset& each : kPresets) known += text(known.empty() ? "" : ", ", each.name);
  throw InvalidArgument(text("there is no shape ", shown(name), "; choose one of ", known));
}

/// Applies one "SIZE=N". The family judges whether the sizes suit each other.
void resize(Preset& preset, std::string_view change) {
  using Size = std::pair<std::string_view, int Preset::*>;
  constexpr auto kSizes = std::to_array<Size>({{"hidden", &Preset::hidden_size},
                                               {"layers", &Preset::layers},
                                               {"heads", &Preset::heads},
                                               {"ffn", &Preset::ffn_size},
                                               {"vocab", &Preset::vocab_size},
                                               {"kv_heads", &Preset::kv_heads},
                                               {"head_dim", &Preset::head_dim},
                                               {"experts", &Preset::experts},
                                               {"chosen", &Preset::chosen},
                                               {"window", &Preset::window}});
  std::string known;
  for (const auto& [name, size] : kSizes) {
    // OPT has no settings for two sizes, which follow from the others.
    const bool follows = preset.family == "opt" && (size == &Preset::kv_heads || size == &Preset::head_dim);
    if (follows || preset.*size == 0) continue;
    known += text(known.empty() ? "" : ", ", name);
    if (!change.starts_with(text(name, "="))) continue;
    const std::string_view digits = change.substr(name.size() + 1);
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), preset.*size);
    if (error == std::errc{} && end == digits.end() && preset.*size >= 1 && preset.*size <= kMaxMatrixSide) return;
  }
  throw InvalidArgument(text(preset.name, " cannot have ", shown(change), "; give SIZE=N with N from 1 to ",
                             kMaxMatrixSide, " for any of ", known));
}

Preset find_preset(const std::string& shape) {
  std::istringstream parts(shape);
  std::string part;
  std::getline(parts, part, ':');
  Preset preset = named_preset(part);
  while (std::getline(parts, part, ',')) resize(preset, part);
  return preset;
}

// The settings that families spell differently.
std::string own_settings(const Preset& preset) {
  if (preset.family == "chatglm") {
    return text(R"("num_layers": )", preset.layers, R"(, "multi_query_group_num": )", preset.kv_heads,
                R"(, "kv_channels": )", preset.head_dim, R"(, "ffn_hidden_size": )", preset.ffn_size,
                R"(, "padded_vocab_size": )", preset.vocab_size, R"(, "seq_length": )", preset.max_positions,
                R"(, "multi_query_attention": true, "add_qkv_bias": true)");
  }
  const std::string sizes = text(R"("num_hidden_layers": )", preset.layers, R"(, "vocab_size": )", preset.vocab_size,
                                 R"(, "max_position_embeddings": )", preset.max_positions);
  if (preset.family == "opt") return text(sizes, R"(, "ffn_dim": )", preset.ffn_size);
  const std::string mixture =
      text(R"(, "num_experts": )", preset.experts, R"(, "num_experts_per_tok": )", preset.chosen,
           R"(, "moe_intermediate_size": )", preset.ffn_size, R"(, "norm_topk_prob": true)");
  return text(sizes, preset.experts > 0 ? mixture : "", R"(, "num_key_value_heads": )", preset.kv_heads,
              R"(, "head_dim": )", preset.head_dim, R"(, "intermediate_size": )", preset.ffn_size,
              R"(, "rope_theta": )", preset.rope_base, R"(, "sliding_window": )",
              preset.window > 0 ? text(preset.window) : "null");
}

void check_mask(double sparsity, SyntheticMask mask) {
  check_sparsity(sparsity);
  if (mask == SyntheticMask::kTwoFour && sparsity != 0.5) {
    throw InvalidArgument(
        text("the sparsity is ", sparsity, ", but that of a 2:4 mask is 0.5; leave it out, or choose another mask"));
  }
}

Model open_synthetic(const SyntheticModel& source, DType dtype) {
  const Preset preset = find_preset(source.shape);
  check_mask(source.sparsity, source.mask);
  // A preset passes through its family like any config, so it gets the family's biases and norms.
  const Decoder decoder = describe_decoder(JsonObject::parse(synthetic_config(source.shape), source.shape));
  Model model{.family = decoder.family,
              .plan = make_plan(decoder, dtype == DType::kAuto ? preset.dtype : dtype),
              .max_positions = decoder.max_positions};
  // Random attention averages a sequence, so that within three layers its tokens would look alike, and all go to the
  // same experts. A large embedding keeps them apart. Every expert is then equally likely, which costs the most bytes.
  if (preset.experts > 0 && model.plan.embedding) model.plan.embedding->scale = kMixtureEmbeddingScale;
  model.tensors = std::make_shared<SyntheticTensors>(tensors_of(model.plan), source.sparsity, source.mask);
  return model;
}

}  // namespace

std::string_view name_of(SyntheticMask mask) { return kMaskNames[static_cast<std::size_t>(mask)]; }

SyntheticMask synthetic_mask(const std::string& name) {
  const auto* found = std::ranges::find(kMaskNames, name);
  if (found == kMaskNames.end())
    throw InvalidArgument(text("there is no mask ", shown(name), "; choose wanda, independent, 2:4, patchy or tiny"));
  return static_cast<SyntheticMask>(found - kMaskNames.begin());
}

std::vector<std::string> synthetic_shapes() {
  std::vector<std::string> names;
  names.reserve(kPresets.size());
  for (const Preset& preset : kPresets) names.emplace_back(preset.name);
  return names;
}

std::string synthetic_config(const std::string& shape) {
  const Preset preset = find_preset(shape);
  return text(R"({"model_type": ")", preset.family, R"(", "hidden_size": )", preset.hidden_size,
              R"(, "num_attention_heads": )", preset.heads, R"(, "tie_word_embeddings": )", std::boolalpha,
              preset.tied_head, ", ", own_settings(preset), "}");
}

SyntheticModel::operator ModelSource() const {
  ModelSource source(shape);
  source.generator = std::make_shared<ModelGenerator>(ModelGenerator{std::bind_front(open_synthetic, *this)});
  return source;
}

SyntheticMatrix synthetic_matrix(int rows, int columns, double sparsity, SyntheticMask mask) {
  if (std::min(rows, columns) < 1 || std::max(rows, columns) > kMaxMatrixSide) {
    throw InvalidArgument(
        text("a matrix of ", rows, " x ", columns, " is out of range; give sides of 1 to ", kMaxMatrixSide));
  }
  check_mask(sparsity, mask);
  const PlannedTensor tensor{.name = "matrix", .shape = {rows, columns}, .role = TensorRole::kBlockMatrix};
  return {.planned = {.parts = {{.weight = tensor.name, .rows = rows}}, .columns = columns},
          .tensors = std::make_shared<SyntheticTensors>(std::span(&tensor, 1), sparsity, mask)};
}

}  // namespace halfweight
