#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <climits>
#include <set>
#include <system_error>
#include <utility>

#include "base/parallel.h"
#include "base/portable.h"
#include "base/text.h"
#include "checkpoint/encodings/bitmask.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxShards = 4096;
constexpr std::int64_t kElementsPerPiece = 1 << 18;

// The name of a file in the folder with this extension, or nothing.
std::string any_file(const fs::path& folder, std::string_view extension) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (entry->path().extension() == extension) return entry->path().filename();
  }
  return {};
}

// AutoGPTQ names its one file after its settings, as in "gptq_model-4bit-128g.safetensors". Empty if there is none.
fs::path autogptq_weights(const fs::path& folder) {
  if (!is_listed(folder / kGptqConfigName)) return {};
  const JsonObject settings = JsonObject::read(folder / kGptqConfigName);
  const fs::path path = folder / text("gptq_model-", settings.find<std::int64_t>("bits").value_or(0), "bit-",
                                      settings.find<std::int64_t>("group_size").value_or(-1), "g.safetensors");
  return is_listed(path) ? path : fs::path();
}

void refuse_gguf(const fs::path& folder) {
  if (folder.extension() == ".gguf" || !any_file(folder, ".gguf").empty()) {
    throw Error(text(folder, " holds a GGUF model, which halfweight cannot read; use the model's safetensors release"));
  }
}

[[noreturn]] void refuse_missing_weights(const fs::path& folder) {
  if (const std::string name = any_file(folder, ".safetensors"); !name.empty()) {
    throw Error(text(folder, " has ", shown(name), " but neither ", kWeightsName, " nor ", kIndexName, kDownloadAgain,
                     ", or if that file holds all the weights, rename it to ", kWeightsName));
  }
  refuse_gguf(folder);
  if (is_listed(folder / "pytorch_model.bin") || is_listed(folder / "pytorch_model.bin.index.json")) {
    throw Error(text(folder,
                     " has only PyTorch .bin weights, which the C++ library cannot read; give it the folder that "
                     "halfweight.hub.model_folder returns in Python, or save the model as safetensors"));
  }
  throw Error(text(folder, " has no weights: ", kWeightsName, " is missing", kDownloadAgain));
}

// PEFT saves an adapter under these names, either alone or beside the base model's weights.
void refuse_adapter(const fs::path& folder) {
  for (const char* name : {"adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"}) {
    if (!is_listed(folder / name)) continue;
    throw Error(text(folder, " holds a LoRA or other adapter (", name,
                     "), which halfweight does not apply; merge it with "
                     "peft.AutoPeftModelForCausalLM.from_pretrained(FOLDER).merge_and_unload().save_pretrained(NEW), "
                     "or if the weights beside it are the ones you mean, move the adapter's files away"));
  }
}

// Finds ASCII's control characters and Unicode's C1 controls, which UTF-8 writes as C2 80 to C2 9F.
bool has_control_character(std::string_view name) {
  const auto is_ascii_control = [](unsigned char letter) { return letter < ' ' || letter == 0x7F; };
  const auto is_c1_control = [](unsigned char lead, unsigned char next) { return lead == 0xC2 && next < 0xA0; };
  return std::ranges::any_of(name, is_ascii_control) || std::ranges::adjacent_find(name, is_c1_control) != name.end();
}

// Whether a shard's name stays inside the folder and is safe to print. The file itself may be a link to anywhere, as
// it is in the Hugging Face cache.
bool is_plain_file_name(const std::string& name) {
  return name.ends_with(".safetensors") && name.size() <= NAME_MAX && name.find('/') == std::string::npos &&
         !has_control_character(name);
}

void check_range(const TensorInfo& tensor, std::int64_t first, std::int64_t count) {
  if (first < 0 || count < 0 || first + count > tensor.elements()) {
    throw Error(text("a read reaches past tensor ", shown(tensor.name), " of shape ", shape_text(tensor.shape)));
  }
}

}  // namespace

JsonObject read_config(const fs::path& folder) {
  if (!is_listed(folder)) throw Error(text("the model folder ", folder, " does not exist or cannot be reached"));
  refuse_adapter(folder);
  if (!is_listed(folder / kConfigName)) {
    refuse_gguf(folder);
    throw Error(text(folder, " is not a model folder; give the folder that holds ", kConfigName, " and the weights"));
  }
  JsonObject config = JsonObject::read(folder / kConfigName);
  read_quantization(config);
  return config;
}

bool declares_encodings(const JsonObject& config) {
  return std::ranges::any_of(kCompressionKeys, [&](const char* key) {
    if (!config.is_set(key)) return false;
    // compressed-tensors also labels a sparse checkpoint whose tensors are plain.
    const JsonObject section = config.object(key);
    return !section.is_set("sparsity_config") || sparsity_format(section.object("sparsity_config")) != "dense" ||
           section.is_set("config_groups") || section.is_set("kv_cache_scheme");
  });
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
  } else if (const fs::path weights = autogptq_weights(folder_); !weights.empty()) {
    files_.emplace_back(weights);
    list_tensors();
  } else {
    refuse_missing_weights(folder_);
  }
  join_parts();
}

void Checkpoint::open_shards() {
  is_sharded_ = true;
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
      if (tensor.info.name.find(".lora_") != std::string::npos) {
        throw Error(text("tensor ", shown(tensor.info.name), " belongs to a LoRA adapter, which halfweight does not ",
                         "apply; call PEFT's merge_and_unload() before saving the model"));
      }
      const auto [first, is_new] = places_.try_emplace(tensor.info.name, Place{&shard.file, &tensor});
      if (!is_new) {
        throw Error(text("tensor ", shown(tensor.info.name), " is in both ", first->second.file->path(), " and ",
                         shard.file.path().filename(), kDownloadAgain));
      }
    }
  }
}

void Checkpoint::join_parts() {
  Parts parts;
  for (const auto& [name, place] : places_) parts[name] = {place.tensor->info, place.file, place.tensor->offset};
  encoded_ = take_sparse_tensors(parts);
  std::vector<const QuantizedTensor*> quantized;
  for (std::unique_ptr<QuantizedTensor>& tensor : take_quantized_tensors(parts, folder_)) {
    quantized.push_back(tensor.get());
    encoded_.push_back(std::move(tensor));
  }
  if (encoded_.empty() && parts.size() == places_.size()) return;

  for (const auto& [name, place] : places_) encoded_bytes_ += parts.contains(name) ? 0 : place.tensor->info.bytes();
  std::set<std::string> joined;
  for (SafetensorsFile& shard : files_) {
    std::erase_if(shard.tensors, [&](const StoredTensor& tensor) { return !parts.contains(tensor.info.name); });
    for (const auto& tensor : encoded_) {
      if (tensor->file() != &shard.file) continue;
      const std::string& name = tensor->info().name;
      if (parts.contains(name) || !joined.insert(name).second) {
        throw Error(text(folder_, " holds tensor ", shown(name), " in two forms; save the model with one of them"));
      }
      shard.tensors.push_back({.info = tensor->info()});
    }
  }
  places_.clear();
  list_tensors();
  for (const auto& tensor : encoded_) places_[tensor->info().name].encoded = tensor.get();
  for (const QuantizedTensor* tensor : quantized) places_[tensor->info().name].quantized = tensor;
}

bool Checkpoint::is_quantized() const {
  return std::ranges::any_of(places_, [](const auto& entry) { return entry.second.quantized != nullptr; });
}

void Checkpoint::require_unquantized(std::string_view command) const {
  if (!is_quantized()) return;
  throw Error(text(folder_, " is quantized, and ", command,
                   " needs plain weights; use the model's unquantized release, ",
                   "or the dequantized copy that `halfweight unpack MODEL OUT` writes"));
}

void Checkpoint::require_original_weights(std::string_view command) const {
  const auto is_original = [](const auto& entry) {
    const std::optional<Quantization>& quantization = entry.second.tensor->info.quantization;
    return !quantization || quantization->type == LevelType::kFp4;
  };
  if (!std::ranges::all_of(places_, is_original)) require_unquantized(command);
}

std::vector<const TensorInfo*> Checkpoint::tensors() const {
  std::vector<const TensorInfo*> all;
  for (const SafetensorsFile& shard : files_) {
    for (const StoredTensor& tensor : shard.tensors) all.push_back(&tensor.info);
  }
  return all;
}

const Checkpoint::Place& Checkpoint::place(const std::string& name) const {
  const auto found = places_.find(name);
  if (found != places_.end()) return found->second;
  throw Error(text("tensor ", shown(name), " is missing from ", folder_, "; check that ", kConfigName,
                   " belongs to these weights, or download the model again"));
}

std::int64_t Checkpoint::Place::piece() const {
  return encoded == nullptr ? kElementsPerPiece : round_up(kElementsPerPiece, encoded->columns());
}

void Checkpoint::Place::read(std::int64_t first, ElementType type, std::span<std::byte> out) const {
  const std::int64_t width = type.bytes;
  if (encoded == nullptr) {
    file->read(tensor->offset + (first * width), out);
    return;
  }
  const auto expand = [&](std::span<std::byte> rows) {
    const std::int64_t first_row = first / encoded->columns();
    return quantized != nullptr ? quantized->dequantize(first_row, type, rows) : encoded->expand(first_row, rows);
  };
  const std::int64_t row_bytes = encoded->columns() * width;
  const std::int64_t skipped = first * width % row_bytes;
  if (skipped == 0 && std::ssize(out) % row_bytes == 0) {
    expand(out);
    return;
  }
  std::vector<std::byte> rows(round_up<std::int64_t>(skipped + std::ssize(out), row_bytes));
  expand(rows);
  std::ranges::copy(std::span(rows).subspan(skipped, out.size()), out.begin());
}

void Checkpoint::read_stored(const std::string& name, std::int64_t first, std::span<std::byte> out) const {
  const Place& found = place(name);
  const std::int64_t width = found.tensor->info.type.bytes;
  const std::int64_t count = std::ssize(out) / width;
  const std::int64_t piece = found.piece();
  check_range(found.tensor->info, first, count);
  parallel_for(ceil_div(count, piece), [&](std::int64_t i) {
    found.read(first + (i * piece), found.tensor->info.type,
               out.subspan(i * piece * width, std::min(piece, count - (i * piece)) * width));
  });
}

std::vector<std::byte> Checkpoint::read_stored(const std::string& name) const {
  std::vector<std::byte> bytes(info(name).bytes());
  read_stored(name, 0, bytes);
  return bytes;
}

void Checkpoint::read_rows(const std::string& name, std::int64_t first_row, DType dtype, std::span<Half> out) const {
  const Place& found = place(name);
  const TensorInfo& tensor = found.tensor->info;
  const std::int64_t first = first_row * (tensor.shape.empty() ? 1 : tensor.shape.back());
  check_range(tensor, first, std::ssize(out));
  std::vector<std::byte> stored;
  for (std::int64_t done = 0; done < std::ssize(out); done += found.piece()) {
    const std::span<Half> piece = out.subspan(done, std::min(found.piece(), std::ssize(out) - done));
    if (found.yields(element_type(dtype))) {
      found.read(first + done, element_type(dtype), std::as_writable_bytes(piece));
      require_finite(tensor, piece, dtype);
    } else {
      stored.resize(piece.size() * tensor.type.bytes);
      found.read(first + done, tensor.type, stored);
      convert(tensor, stored, dtype, piece);
    }
  }
}

QuantizedRows Checkpoint::read_quantized(const std::string& name, std::int64_t first_row, std::int64_t rows) const {
  const QuantizedTensor* tensor = place(name).quantized;
  if (tensor == nullptr) return TensorSource::read_quantized(name, first_row, rows);
  check_range(tensor->info(), first_row * tensor->columns(), rows * tensor->columns());
  return tensor->read(first_row, rows);
}

std::vector<float> Checkpoint::read_vector(const std::string& name) const {
  const Place& found = place(name);
  TensorInfo tensor = found.tensor->info;
  if (found.yields(kStoredFloat32)) tensor.type = kStoredFloat32;
  std::vector<std::byte> stored(tensor.bytes());
  found.read(0, tensor.type, stored);
  std::vector<float> values(tensor.elements());
  convert(tensor, stored, values);
  return values;
}

}  // namespace halfweight
