#include "checkpoint/quantized/forms.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "checkpoint/quantized/part_cache.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

namespace fs = std::filesystem;

struct Form {
  std::string_view method;
  QuantizationConfig (*read)(const JsonObject& section);
  /// Where the form's older releases saved their settings, in place of config.json.
  const char* own_file = nullptr;
};

constexpr auto kForms = std::to_array<Form>({
    {"compressed-tensors", read_compressed_tensors_config},
    {"sparseml", read_compressed_tensors_config},
    {"gptq", read_gptq_config, kGptqConfigName},
    {"awq", read_awq_config, "quant_config.json"},
    {"fp8", read_fp8_config},
    {"fbgemm_fp8", read_fp8_config},
    {"modelopt", read_modelopt_config, "hf_quant_config.json"},
    {"mxfp4", read_mxfp4_config},
});

// A module that has a tensor with one of these names is quantized.
constexpr auto kWeightParts =
    std::to_array<std::string_view>({"qweight", "weight_packed", "weight_scale", "weight_scale_inv"});
// Fused experts are no module. They have a name that ends in this, and their parts add one of the suffixes below.
constexpr std::string_view kFusedExperts = "_proj";
constexpr auto kFusedWeightParts = std::to_array<std::string_view>({"_blocks", "_scale", "_scale_inv", "_scales"});
constexpr auto kActivationParts = std::to_array<std::string_view>(
    {"act_scale", "activation_scale", "input_scale", "input_scale_ub", "input_zero_point", "k_scale", "k_zero_point",
     "kv_scale", "output_scale", "output_zero_point", "prob_scale", "q_scale", "q_zero_point", "v_scale",
     "v_zero_point"});

bool is_one_of(const std::string& name, std::span<const std::string_view> parameters) {
  const std::size_t dot = name.rfind('.');
  return dot != std::string::npos && std::ranges::count(parameters, std::string_view(name).substr(dot + 1)) > 0;
}

// The fused experts whose quantized weights the tensor `name` is a part of, or an empty string.
std::string fused_experts_of(const std::string& name) {
  const std::size_t start = name.rfind(kFusedExperts);
  if (start == std::string::npos) return {};
  const std::size_t end = start + kFusedExperts.size();
  return std::ranges::count(kFusedWeightParts, std::string_view(name).substr(end)) > 0 ? name.substr(0, end) : "";
}

QuantizationConfig read_section(const JsonObject& section, const std::string& fallback_method) {
  const std::string method = read_name(section, "quant_method", fallback_method);
  const auto* form = std::ranges::find(kForms, method, &Form::method);
  if (form == kForms.end()) section.refuse("quant_method", kNoReader);
  return form->read(section);
}

// The largest plain weight is the embedding, unless that is quantized too.
ElementType plain_type_of(const Parts& parts) {
  const TensorInfo* largest = nullptr;
  for (const auto& [name, part] : parts) {
    if (!name.ends_with(".weight") || !part.info.is_float()) continue;
    if (largest == nullptr || part.info.elements() > largest->elements()) largest = &part.info;
  }
  return largest == nullptr ? kStoredBFloat16 : largest->type;
}

std::unique_ptr<QuantizedTensor> take_tensor(Parts& parts, const std::string& module, const QuantizedContext& context) {
  switch (context.config.layout) {
    case QuantizedLayout::kGptq:
    case QuantizedLayout::kGptqV2:
      return take_gptq_tensor(parts, module, context);
    case QuantizedLayout::kAwq:
      return take_awq_tensor(parts, module, context);
    case QuantizedLayout::kRowMajor:
    case QuantizedLayout::kMxfp4:
      break;
  }
  return take_row_major_tensor(parts, module, context);
}

}  // namespace

std::optional<QuantizationConfig> read_quantization(const JsonObject& config) {
  std::optional<QuantizationConfig> found;
  for (const char* key : kCompressionKeys) {
    if (!config.is_set(key)) continue;
    const JsonObject section = config.object(key);
    // Early releases of these two libraries do not name their method.
    std::string method;
    if (section.is_set("sparsity_config") || section.is_set("config_groups")) method = "compressed-tensors";
    if (section.is_set("quant_algo")) method = "modelopt";
    if (method.empty() && !section.is_set("quant_method")) config.refuse(key, kNoReader);
    QuantizationConfig read = read_section(section, method);
    if (!found || found->schemes.empty()) found = std::move(read);
  }
  return found;
}

std::optional<QuantizationConfig> read_folder_quantization(const fs::path& folder) {
  if (is_listed(folder / kConfigName)) {
    if (auto config = read_quantization(JsonObject::read(folder / kConfigName))) return config;
  }
  for (const Form& form : kForms) {
    if (form.own_file == nullptr || !is_listed(folder / form.own_file)) continue;
    return read_section(JsonObject::read(folder / form.own_file), std::string(form.method));
  }
  return std::nullopt;
}

std::vector<std::unique_ptr<QuantizedTensor>> take_quantized_tensors(Parts& parts, const fs::path& folder) {
  const auto is_activation_part = [](const auto& part) {
    return is_one_of(part.first, kActivationParts) || part.first.ends_with("_proj_activation_scale");
  };
  std::set<std::string> modules;
  std::set<std::string> fused;
  for (const auto& [name, part] : parts) {
    if (is_one_of(name, kWeightParts)) modules.insert(module_of(name));
    if (std::string experts = fused_experts_of(name); !experts.empty()) fused.insert(std::move(experts));
  }
  const bool has_weights = !modules.empty() || !fused.empty();
  if (!has_weights && std::ranges::none_of(parts, is_activation_part)) return {};

  const std::optional<QuantizationConfig> config = read_folder_quantization(folder);
  if (has_weights && (!config || config->schemes.empty())) {
    throw Error(text("module ", shown(*(modules.empty() ? fused : modules).begin()),
                     " has the tensors of a quantized weight, but ", kConfigName,
                     " does not say how they are quantized", kCheckConfig));
  }
  if (!config) return {};
  std::erase_if(parts, is_activation_part);
  const QuantizedContext context{*config, plain_type_of(parts), std::make_shared<PartCache>()};
  std::vector<std::unique_ptr<QuantizedTensor>> tensors;
  tensors.reserve(modules.size() + fused.size());
  for (const std::string& module : modules) tensors.push_back(take_tensor(parts, module, context));
  const auto take_fused = config->layout == QuantizedLayout::kMxfp4 ? take_mxfp4_tensor : take_row_major_experts;
  for (const std::string& name : fused) tensors.push_back(take_fused(parts, name, context));
  return tensors;
}

}  // namespace halfweight
