// Mutates the description of a model folder as a tree, so that nearly every input gets past the parsers.
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <random>

#include "fuzz/folder.h"
#include "fuzz/seeds.h"

namespace halfweight::fuzz {
namespace {

// Replacement values and keys: the limits of each numeric type, and words that the readers know but no seed has.
constexpr const char* kValues = R"([0, 1, 2, 3, 4, 7, 8, 9, 63, 64, 65, 255, 256, 1024, 31744, 32640, 262144, 2097152,
    16777216, 2139095039, 2147483647, 2147483648, 4294967296, 9007199254740991, 9223372036854775807,
    18446744073709551615, -1, -2147483648, -9007199254740991, -0.0, 0.5, 1e-7, 1e-20, 1.2e-38, 1e-320, 1e20, 3.4e38,
    1e308, -1e308, null, true, false, "", [], {}, [0], [[]], "F64", "I8", "I32", "sparse-24-bitmask", "dense", "awq",
    "default", "F8_E4M3", "gptq", "gptq_v2", "fp8", "modelopt", "tensor", "channel", "group", "block", "float",
    "../1.safetensors", "3.safetensors", "mistral3", "ministral", "su"])";
constexpr const char* kKeys = R"(["activation_function", "alibi", "attention_factor", "compression_config",
    "config_groups", "enable_bias", "is_causal", "layernorm_epsilon", "m.bias", "m.weight", "m.weight.compressed",
    "model.embed_tokens.weight", "model.layers.0.self_attn.rotary_emb.inv_freq", "model.norm.weight",
    "partial_rotary_factor", "position_encoding_2d", "post_layer_norm", "pre_seq_len", "quantization_bit", "rmsnorm",
    "rope_ratio", "_remove_final_layer_norm", "actorder", "desc_act", "group_size", "m.g_idx", "m.weight_g_idx",
    "m.weight_scale_inv", "m.weight_zero_point", "quant_algo", "symmetric", "decoder_sparse_step", "mlp_only_layers",
    "no_rope_layers", "num_experts", "rope_local_base_freq", "swiglu_limit", "e.down_proj_scale", "text_config"])";
constexpr std::size_t kLongText = 2000;

struct Member {
  Json* parent;
  Json::iterator place;
};

void list_members(Json& parent, std::vector<Member>& members) {
  if (!parent.is_structured()) return;
  for (auto place = parent.begin(); place != parent.end(); ++place) {
    members.push_back({&parent, place});
    list_members(*place, members);
  }
}

class Mutator {
 public:
  Json mutate(Json folder, unsigned seed) {
    random_.seed(seed);
    if (!folder.is_object() || folder.empty() || seed % kSeedPeriod == 0) return any_seed();
    std::vector<Member> members;
    list_members(folder, members);
    const Member target = pick(members);
    change(*target.parent, target.place);
    return folder;
  }

 private:
  template <typename List>
  const typename List::value_type& pick(const List& list) {
    return list[random_() % list.size()];
  }
  Json any_seed() { return pick(pick(seeds_)); }

  std::string changed(std::string text) {
    if (random_() % 32 == 0) return std::string(kLongText, 'x') + text;
    const std::size_t size = text.size();
    text.resize(size + 8);
    text.resize(LLVMFuzzerMutate(reinterpret_cast<std::uint8_t*>(text.data()), size, text.size()));
    return text;
  }

  Json nudged(const Json& value) {
    if (value.is_string()) return changed(value);
    if (value.is_boolean()) return !value.get<bool>();
    if (value.is_number_float()) return value.get<double>() * std::pow(10, static_cast<int>(random_() % 41) - 20);
    if (!value.is_number()) return pick(values_);
    const auto bits = value.get<std::uint64_t>();
    return pick(std::array{bits + 1, bits - 1, bits * 2, bits / 2, bits ^ (std::uint64_t{1} << (random_() % 64))});
  }

  void graft(Json& parent) {
    Json donor = any_seed();
    std::vector<Member> members;
    list_members(donor, members);
    const Member gift = pick(members);
    if (parent.is_array()) {
      parent.push_back(*gift.place);
    } else if (gift.parent->is_object()) {
      parent[gift.place.key()] = *gift.place;
    }
  }

  void change(Json& parent, const Json::iterator& place) {
    const Json& value = *place;
    const auto choice = random_() % 10;
    if (choice < 3) {
      *place = nudged(value);
    } else if (choice < 6) {
      *place = pick(values_);
    } else if (choice == 6) {
      parent.erase(place);
    } else if (choice == 7) {
      graft(parent);
    } else if (parent.is_array()) {
      parent.push_back(nudged(value));
    } else if (choice == 8) {
      parent[changed(place.key())] = value;
    } else {
      parent[pick(keys_).get<std::string>()] = random_() % 2 == 0 ? value : pick(values_);
    }
  }

  std::minstd_rand random_;
  std::array<std::vector<Json>, 2> seeds_{checkpoint_seeds(), model_seeds()};
  Json values_ = Json::parse(kValues);
  Json keys_ = Json::parse(kKeys);
};

Json parse(const std::uint8_t* data, std::size_t size) { return Json::parse(data, data + size, nullptr, false); }

}  // namespace
}  // namespace halfweight::fuzz

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  namespace fuzz = halfweight::fuzz;
  static const halfweight::test::TempFolder kFolder;
  const fuzz::Json description = fuzz::parse(data, size);
  if (!description.is_object()) return 0;
  fuzz::write_folder(description, kFolder.path());
  const fuzz::Json config = fuzz::member(description, halfweight::kConfigName, fuzz::Json::object());
  if (!config.contains("model_type")) fuzz::read_checkpoint(kFolder.path());
  fuzz::read_model(kFolder.path());
  return 0;
}

std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t max_size, unsigned seed) {
  namespace fuzz = halfweight::fuzz;
  static fuzz::Mutator mutator;
  return fuzz::put(fuzz::dump(mutator.mutate(fuzz::parse(data, size), seed)), data, max_size);
}
