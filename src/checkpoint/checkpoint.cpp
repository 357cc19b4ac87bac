#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <climits>
#include <set>
#include <system_error>
#include <utility>

#include "base/parallel.h"
#include "base/portable.h"
#include "base/text.h"
#include "checkpoint/bitmask.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxShards = 4096;
// A sparse tensor is expanded in pieces that stay in the second-level cache.
constexpr std::int64_t kElementsPerPiece = 1 << 18;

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

std::string format_of(const JsonObject& sparsity) { return sparsity.find<std::string>("format").value_or("dense"); }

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
  if (const std::string format = format_of(sparsity);
      format != "dense" && format != kBitmaskFormat && format != kBitmask24Format) {
    sparsity.refuse("format",
                    "a compressed-tensors format that halfweight cannot read; save the model with "
                    "save_compressed=False");
  }
}

// In UTF-8, the second block of control characters is the bytes C2 80 to C2 9F.
bool has_control_character(std::string_view name) {
  const auto is_first_block = [](unsigned char letter) { return letter < ' ' || letter == 0x7F; };
  const auto is_second_block = [](unsigned char lead, unsigned char next) { return lead == 0xC2 && next < 0xA0; };
  return std::ranges::any_of(name, is_first_block) || std::ranges::adjacent_find(name, is_second_block) != name.end();
}

// Only the name is judged, which messages then show as it is. The file may be a link to anywhere, as in the Hugging
// Face cache.
bool is_plain_file_name(const std::string& name) {
  return name.ends_with(".safetensors") && name.size() <= NAME_MAX && name.find('/') == std::string::npos &&
         !has_control_character(name);
}

void check_range(const TensorInfo& tensor, std::int64_t first, std::int64_t count) {
  if (first < 0 || count < 0 || first + count > tensor.elements()) {
    throw Error(text("a read reaches past tensor ", shown(tensor.name), " of shape ", shape_text(tensor.shape)));
  }
}

std::int64_t rows_per_piece(const SparseTensor& tensor) { return ceil_div(kElementsPerPiece, tensor.columns()); }

// Calls `take(bytes, piece)` for the pieces of `out`, which has room for whole rows from `first_row` on.
template <typename Value, typename Take>
void read_sparse(const SparseTensor& tensor, std::int64_t first_row, std::span<Value> out, Take take) {
  const std::int64_t columns = tensor.columns();
  const std::int64_t width = tensor.info().type.bytes;
  check_range(tensor.info(), first_row * columns, std::ssize(out));
  const std::int64_t step =
      std::min(rows_per_piece(tensor), ceil_div<std::int64_t>(std::ssize(out), columns)) * columns;
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(step * width);
  for (std::int64_t done = 0; done < std::ssize(out); done += step) {
    const std::int64_t count = std::min(step, std::ssize(out) - done);
    const std::span<std::byte> bytes(buffer.get(), ceil_div(count, columns) * columns * width);
    tensor.expand(first_row + (done / columns), bytes);
    take(bytes, out.subspan(done, count));
  }
}

}  // namespace

JsonObject read_config(const fs::path& folder) {
  if (!is_listed(folder)) throw Error(text("the model folder ", folder, " does not exist or cannot be reached"));
  if (!is_listed(folder / kConfigName)) {
    refuse_gguf(folder);
    throw Error(text(folder, " is not a model folder; give the folder that holds ", kConfigName, " and the weights"));
  }
  JsonObject config = JsonObject::read(folder / kConfigName);
  for (const char* key : kCompressionKeys) refuse_compression(config, key);
  return config;
}

bool declares_bitmasks(const JsonObject& config) {
  return std::ranges::any_of(kCompressionKeys, [&](const char* key) {
    return config.is_set(key) && format_of(config.object(key).object("sparsity_config")) != "dense";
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
  } else {
    refuse_missing_weights(folder_);
  }
  join_parts();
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

void Checkpoint::join_parts() {
  Parts parts;
  for (const auto& [name, place] : places_) parts[name] = {place.tensor->info, place.file, place.tensor->offset};
  sparse_ = take_sparse_tensors(parts);
  if (sparse_.empty()) return;

  for (const auto& [name, place] : places_) sparse_bytes_ += parts.contains(name) ? 0 : place.tensor->info.bytes();
  std::set<std::string> joined;
  for (SafetensorsFile& shard : files_) {
    std::erase_if(shard.tensors, [&](const StoredTensor& tensor) { return !parts.contains(tensor.info.name); });
    for (const auto& tensor : sparse_) {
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
  for (const auto& tensor : sparse_) places_[tensor->info().name].sparse = tensor.get();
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

std::span<const std::byte> Checkpoint::stored(const std::string& name, std::int64_t first, std::int64_t count) const {
  const auto& [file, tensor, sparse] = place(name);
  const TensorInfo& info = tensor->info;
  check_range(info, first, count);
  if (sparse != nullptr) return expand(*sparse, first, count);
  return file->bytes(tensor->offset + (first * info.type.bytes), count * info.type.bytes);
}

std::span<const std::byte> Checkpoint::expand(const SparseTensor& tensor, std::int64_t first,
                                              std::int64_t count) const {
  const std::int64_t width = tensor.info().type.bytes;
  const std::int64_t row_bytes = tensor.columns() * width;
  const std::int64_t first_row = first / tensor.columns();
  const std::int64_t rows = ceil_div(first + count, tensor.columns()) - first_row;
  const std::int64_t step = rows_per_piece(tensor);
  auto buffer = std::make_unique_for_overwrite<std::byte[]>(rows * row_bytes);
  const std::span<std::byte> bytes(buffer.get(), rows * row_bytes);
  parallel_for(ceil_div(rows, step), [&](std::int64_t i) {
    const std::int64_t row = i * step;
    tensor.expand(first_row + row, bytes.subspan(row * row_bytes, std::min(step, rows - row) * row_bytes));
  });
  const std::scoped_lock lock(expanded_mutex_);
  expanded_.push_back(std::move(buffer));
  return bytes.subspan(first % tensor.columns() * width, count * width);
}

void Checkpoint::release_pages() const {
  for (const SafetensorsFile& shard : files_) shard.file.release_pages();
  const std::scoped_lock lock(expanded_mutex_);
  expanded_.clear();
}

void Checkpoint::read_rows(const std::string& name, std::int64_t first_row, DType dtype, std::span<Half> out) const {
  const Place& found = place(name);
  const TensorInfo& tensor = found.tensor->info;
  if (found.sparse != nullptr) {
    read_sparse(*found.sparse, first_row, out, [&](auto bytes, auto piece) { convert(tensor, bytes, dtype, piece); });
    return;
  }
  const std::int64_t columns = tensor.shape.empty() ? 1 : tensor.shape.back();
  convert(tensor, stored(name, first_row * columns, std::ssize(out)), dtype, out);
}

std::vector<float> Checkpoint::read_vector(const std::string& name) const {
  const Place& found = place(name);
  const TensorInfo& tensor = found.tensor->info;
  std::vector<float> values(tensor.elements());
  if (found.sparse != nullptr) {
    read_sparse(*found.sparse, 0, std::span(values), [&](auto bytes, auto piece) { convert(tensor, bytes, piece); });
  } else {
    convert(tensor, stored(name, 0, tensor.elements()), values);
  }
  return values;
}

}  // namespace halfweight
