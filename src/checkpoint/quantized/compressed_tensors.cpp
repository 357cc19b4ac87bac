// The config of the compressed-tensors library, which llm-compressor writes. row_major.cpp reads its tensors.
#include <algorithm>
#include <array>

#include "checkpoint/encodings/bitmask.h"
#include "checkpoint/quantized/forms.h"

namespace halfweight {
namespace {

constexpr auto kFormats =
    std::to_array<std::string_view>({"pack-quantized", "int-quantized", "float-quantized", "naive-quantized"});

// A group's own format, if it has one, overrides the section's.
void check_format(const JsonObject& section, const JsonObject& group) {
  const JsonObject& holder = group.is_set("format") ? group : section;
  const std::string format = read_name(holder, "format", "dense");
  if (format == "dense" || format == "fakequant") {
    holder.refuse("format",
                  "so the weights are to be quantized but are not stored that way; save the model with "
                  "save_compressed=True");
  }
  if (std::ranges::count(kFormats, format) == 0) holder.refuse("format", kNoReader);
}

LevelType read_type(const JsonObject& weights) {
  const std::string type = read_name(weights, "type", "int");
  if (type == "int") return read_integer_type(weights, "num_bits", 8);
  if (type != "float" || weights.find<double>("num_bits").value_or(8) != 8) weights.refuse("type", kNoReader);
  return LevelType::kFp8;
}

// With `actorder` "weight", the columns were only quantized in another order, and their groups are consecutive.
bool reorders_groups(const JsonObject& weights) {
  if (!weights.is_set("actorder")) return false;
  if (!weights.is_string("actorder")) return true;
  const std::string order = read_name(weights, "actorder", "");
  return order == "group" || order == "dynamic";
}

Scheme read_scheme(const JsonObject& weights) {
  Scheme scheme{.type = read_type(weights)};
  const int group_size = read_group_size(weights, "group_size", 0);
  const char* implied = group_size > 0 ? "group" : "channel";
  const std::string strategy = read_name(weights, "strategy", weights.is_set("group_size") ? implied : "tensor");
  if (strategy == "tensor") {
    scheme.block_rows = 0;
  } else if (strategy == "group") {
    scheme.group_size = group_size;
  } else if (strategy == "block") {
    scheme = read_block_scheme(weights, "block_structure", scheme.type);
  } else if (strategy != "channel") {
    weights.refuse("strategy", kNoReader);
  }
  scheme.needs_zero_points = !weights.find<bool>("symmetric").value_or(true);
  if (scheme.needs_zero_points && scheme.type == LevelType::kFp8) weights.refuse("symmetric", kNoReader);
  scheme.needs_group_index = reorders_groups(weights);
  return scheme;
}

}  // namespace

QuantizationConfig read_compressed_tensors_config(const JsonObject& section) {
  if (section.is_set("transform_config")) section.refuse("transform_config", kNoReader);
  check_sparsity_format(section.object("sparsity_config"));
  QuantizationConfig config;
  const JsonObject groups = section.object("config_groups");
  for (const std::string& name : groups.keys()) {
    const JsonObject group = groups.object(name);
    if (!group.is_set("weights")) continue;  // It quantizes only activations.
    check_format(section, group);
    config.schemes.push_back(read_scheme(group.object("weights")));
    const JsonObject inputs = group.object("input_activations");
    config.has_fp8_activations |=
        read_name(inputs, "type", "") == "float" && inputs.find<double>("num_bits").value_or(8) == 8;
  }
  return config;
}

}  // namespace halfweight
