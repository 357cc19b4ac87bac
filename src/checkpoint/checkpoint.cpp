#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <set>
#include <system_error>
#include <utility>

#include "base/text.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxShards = 4096;

// A dangling link counts, so that opening it names the file that a download left out.
bool is_listed(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

// The name of a file in the folder with this extension, or nothing.
std::string any_file(const fs::path& folder, std::string_view extension) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (entry->path().extension() == extension) return entry->path().filename();
  }
  return {};
}

void refuse_gguf(const fs::path& folder) {
  if (folder.extension() == ".gguf" || !any_file(folder, ".gguf").empty()) {
    throw Error(text(folder, " holds a GGUF model, which halfweight cannot read; use the model's safetensors release"));
  }
}

[[noreturn]] void refuse_missing_weights(const fs::path& folder) {
  if (const std::string name = any_file(folder, ".safetensors"); !name.empty()) {
    throw Error(text(folder, " has ", shown(name), " but neither ", kWeightsName, " nor ", kIndexName, kDownloadAgain));
  }
  refuse_gguf(folder);
  if (is_listed(folder / "pytorch_model.bin") || is_listed(folder / "pytorch_model.bin.index.json")) {
    throw Error(text(folder,
                     " has only PyTorch .bin weights, which the C++ library cannot read; give it the folder that "
                     "halfweight.hub.model_folder returns in Python, or save the model as safetensors"));
  }
  throw Error(text(folder, " has no weights: ", kWeightsName, " is missing", kDownloadAgain));
}

// compressed-tensors also labels checkpoints whose tensors are plain, and those can be read.
void refuse_compression(const JsonObject& config, const std::string& key) {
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
  if (sparsity.find<std::string>("format").value_or("dense") != "dense") {
    sparsity.refuse("format",
                    "a compressed-tensors format that halfweight cannot read; save the model with "
                    "save_compressed=False");
  }
}

// Only the name is judged. The file may be a link to anywhere, as in the Hugging Face cache.
bool is_plain_file_name(const std::string& name) {
  return name.ends_with(".safetensors") &&
         std::ranges::none_of(name, [](unsigned char letter) { return letter == '/' || letter < ' '; });
}

}  // namespace

JsonObject read_config(const fs::path& folder) {
  if (!is_listed(folder)) throw Error(text("the model folder ", folder, " does not exist or cannot be reached"));
  if (!is_listed(folder / kConfigName)) {
    refuse_gguf(folder);
    throw Error(text(folder, " is not a model folder; give the folder that holds ", kConfigName, " and the weights"));
  }
  JsonObject config = JsonObject::read(folder / kConfigName);
  for (const char* key : {"quantization_config", "compression_config", "quantization"}) refuse_compression(config, key);
  return config;
}

JsonObject read_generation_config(const fs::path& folder) {
  const fs::path path = folder / kGenerationConfigName;
  return is_listed(path) ? JsonObject::read(path) : JsonObject::parse("{}", kGenerationConfigName);
}

Checkpoint::Checkpoint(fs::path folder) : folder_(std::move(folder)) {
  if (is_listed(folder_ / kWeightsName)) {
    files_.emplace_back(folder_ / kWeightsName);
    list_tensors();
  } else if (is_listed(folder_ / kIndexName)) {
    open_shards();
  } else {
    refuse_missing_weights(folder_);
  }
}

void Checkpoint::open_shards() {
  const JsonObject index = JsonObject::read(folder_ / kIndexName);
  if (!index.is_set("weight_map")) index.refuse("weight_map", text("so the index names no shard", kDownloadAgain));
  const JsonObject shard_of = index.object("weight_map");
  const std::vector<std::string> names = shard_of.keys();
  std::set<std::string> shards;
  for (const std::string& name : names) {
    auto shard = shard_of.get<std::string>(name);
    if (!is_plain_file_name(shard)) {
      shard_of.refuse(name, text("which is not a .safetensors file in the model's own folder", kDownloadAgain));
    }
    shards.insert(std::move(shard));
  }
  if (shards.size() > kMaxShards) {
    index.refuse("weight_map", text("with more shards than the limit of ", kMaxShards, "; save larger shards"));
  }

  for (const std::string& shard : shards) files_.emplace_back(folder_ / shard);
  list_tensors();
  for (const std::string& name : names) {
    if (!contains(name) || place(name).file->path().filename() != shard_of.get<std::string>(name)) {
      shard_of.refuse(name, text("but that shard has no such tensor", kDownloadAgain));
    }
  }
}

void Checkpoint::list_tensors() {
  for (const SafetensorsFile& shard : files_) {
    for (const StoredTensor& tensor : shard.tensors) {
      const auto [first, is_new] = places_.try_emplace(tensor.info.name, Place{&shard.file, &tensor});
      if (!is_new) {
        throw Error(text("tensor ", shown(tensor.info.name), " is in both ", first->second.file->path(), " and ",
                         shard.file.path().filename(), kDownloadAgain));
      }
    }
  }
}

const Checkpoint::Place& Checkpoint::place(const std::string& name) const {
  const auto found = places_.find(name);
  if (found != places_.end()) return found->second;
  if (contains(name + "_orig")) {
    throw Error(text(folder_, " has tensor ", shown(name + "_orig"), " in place of ", shown(name),
                     "; call torch.nn.utils.prune.remove on each pruned layer before saving the model"));
  }
  throw Error(text("tensor ", shown(name), " is missing from ", folder_, "; check that ", kConfigName,
                   " belongs to these weights, or download the model again"));
}

std::span<const std::byte> Checkpoint::stored(const std::string& name, std::int64_t first, std::int64_t count) const {
  const auto& [file, tensor] = place(name);
  const TensorInfo& info = tensor->info;
  if (first < 0 || count < 0 || first + count > info.elements()) {
    throw Error(text("a read reaches past tensor ", shown(name), " of shape ", shape_text(info.shape)));
  }
  return file->bytes(tensor->offset + (first * info.type.bytes), count * info.type.bytes);
}

void Checkpoint::release_pages() const {
  for (const SafetensorsFile& shard : files_) shard.file.release_pages();
}

void Checkpoint::read_rows(const std::string& name, std::int64_t first_row, DType dtype, std::span<Half> out) const {
  const TensorInfo& tensor = info(name);
  const std::int64_t columns = tensor.shape.empty() ? 1 : tensor.shape.back();
  convert(tensor, stored(name, first_row * columns, std::ssize(out)), dtype, out);
}

std::vector<float> Checkpoint::read_vector(const std::string& name) const {
  const TensorInfo& tensor = info(name);
  std::vector<float> values(tensor.elements());
  convert(tensor, stored(name, 0, tensor.elements()), values);
  return values;
}

}  // namespace halfweight
