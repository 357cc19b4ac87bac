#include "checkpoint/encodings/encodings.h"

#include "base/text.h"
#include "checkpoint/encodings/bitmask.h"
#include "checkpoint/encodings/masked.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

// The names that end in `suffix`, without it.
std::vector<std::string> stems(const Parts& parts, std::string_view suffix) {
  std::vector<std::string> found;
  for (const auto& [name, part] : parts) {
    if (name.ends_with(suffix)) found.push_back(name.substr(0, name.size() - suffix.size()));
  }
  return found;
}

}  // namespace

// compressed-tensors also labels checkpoints whose tensors are plain, and those can be read.
void check_encoding(const JsonObject& config, const std::string& key) {
  if (!config.is_set(key)) return;
  constexpr std::string_view kQuantized = "so the weights are quantized; use the model's unquantized release";
  const JsonObject compression = config.object(key);
  const std::string method = compression.find<std::string>("quant_method").value_or("");
  if (!method.empty() && method != "compressed-tensors" && method != "sparseml") {
    compression.refuse("quant_method", kQuantized);
  }
  if (compression.is_set("config_groups") || compression.is_set("kv_cache_scheme") ||
      compression.is_set("transform_config") || !compression.is_set("sparsity_config")) {
    if (method.empty()) config.refuse(key, kQuantized);
    compression.refuse("quant_method", kQuantized);
  }
  const JsonObject sparsity = compression.object("sparsity_config");
  if (const std::string format = sparsity_format(sparsity);
      format != "dense" && format != kBitmaskFormat && format != kBitmask24Format) {
    sparsity.refuse("format",
                    "a compressed-tensors format that halfweight cannot read; save the model with "
                    "save_compressed=False");
  }
}

std::vector<std::unique_ptr<EncodedTensor>> take_encoded_tensors(Parts& parts) {
  std::vector<std::unique_ptr<EncodedTensor>> tensors;
  for (const std::string& stem : stems(parts, ".compressed")) tensors.push_back(take_bitmask_tensor(parts, stem));
  restore_tied_original(parts);
  for (const std::string parameter : {"weight", "bias"}) {
    for (const std::string& stem : stems(parts, parameter + "_orig")) {
      tensors.push_back(take_masked_tensor(parts, stem + parameter));
    }
  }
  return tensors;
}

Part take_part(Parts& parts, const std::string& name, const std::string& companion) {
  auto node = parts.extract(name);
  if (!node)
    throw Error(text("the checkpoint has tensor ", shown(companion), " but not ", shown(name), kDownloadAgain));
  return std::move(node.mapped());
}

}  // namespace halfweight
