#include "checkpoint/checkpoint_writer.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <random>
#include <system_error>
#include <utility>
#include <vector>

#include "base/text.h"
#include "checkpoint/strided_copy.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kElementsPerCopy = 1 << 21;

// transformers no longer reads the sparse formats: it would skip a packed matrix's parts and initialize the matrix
// randomly. It expects this key to name the weights file, so a message stored there makes it fail and print that
// message instead.
constexpr const char* kWeightsFileKey = "transformers_weights";
constexpr const char* kNotForTransformers =
    "these weights are packed, which transformers cannot read; `halfweight unpack MODEL OUT` writes a copy that it can";
// Stored checkpoints are recognized by the first part, so it must stay as it is.
constexpr std::string_view kForeignExperts = "these experts are stored one by one";
constexpr std::string_view kForeignExpertsRemedy =
    ", which transformers cannot read for this architecture; `halfweight unpack MODEL OUT` writes a copy that it can";

// The lower-case prefixes of the files that are copied with a model. The model card and other copies of the weights
// describe the source, so they are left out. The Python files are those that transformers runs for ChatGLM2.
// A multimodal model needs its processors' configs to load elsewhere.
constexpr auto kModelFiles = std::to_array<std::string_view>(
    {"generation_config", "licen", "model_licen", "notice", "copying", "use_policy", "configuration_", "modeling_",
     "quantization.py", "preprocessor_config", "processor_config"});
constexpr const char* kTemplateFolder = "additional_chat_templates";
constexpr auto kTokenizerFiles =
    std::to_array<std::string_view>({"tokenizer", "tokenization_", "special_tokens_map", "added_tokens", "vocab",
                                     "merges", "tekken", "chat_template", kTemplateFolder});

bool is_companion(std::string name, std::span<const std::string_view> starts) {
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return std::ranges::any_of(starts, [&](std::string_view start) { return name.starts_with(start); });
}

// Copies the contents, since the source may be a link into a cache.
void copy_contents(const fs::path& from, const fs::path& to) {
  const InputFile file(from);
  const std::string contents = file.characters(0, file.size());
  std::error_code ignored;
  fs::remove(to, ignored);
  write_new_file(to, contents);
}

void copy_matching(const fs::path& from, const fs::path& to, std::span<const std::string_view> starts) {
  try {
    for (const fs::directory_entry& entry : fs::directory_iterator(from)) {
      const fs::path name = entry.path().filename();
      if (!is_companion(name, starts)) continue;
      if (!entry.is_directory()) {
        copy_contents(entry.path(), to / name);
      } else if (name == kTemplateFolder) {
        fs::create_directory(to / name);
        for (const fs::path& file : fs::directory_iterator(entry.path())) {
          if (file.extension() == ".jinja") copy_contents(file, to / name / file.filename());
        }
      }
    }
  } catch (const fs::filesystem_error& error) {
    throw Error(text("cannot copy the model's files at ", error.path1(), ": ", error.code().message()));
  }
}

std::vector<TensorInfo> output_tensors(const Checkpoint& source, const SafetensorsFile& shard, const Packing& packing) {
  std::vector<TensorInfo> tensors;
  for (const StoredTensor& tensor : shard.tensors) {
    if (const auto parts = packing.parts.find(tensor.info.name); parts != packing.parts.end()) {
      tensors.insert(tensors.end(), parts->second.begin(), parts->second.end());
    } else {
      TensorInfo& plain = tensors.emplace_back(tensor.info);
      if (source.is_transposed_when_plain(plain.name)) std::swap(plain.shape[1], plain.shape[2]);
    }
  }
  return tensors;
}

std::int64_t output_bytes(const Checkpoint& source, const Packing& packing) {
  std::int64_t bytes = 0;
  for (const SafetensorsFile& shard : source.files()) {
    for (const TensorInfo& tensor : output_tensors(source, shard, packing)) bytes += tensor.bytes();
  }
  return bytes;
}

// The JSON value of the output's `kWeightsFileKey`.
std::string message_for_transformers(const Packing& packing) {
  if (packing.has_foreign_experts) return json_string(text(kForeignExperts, kForeignExpertsRemedy));
  return packing.stops_transformers ? json_string(kNotForTransformers) : "null";
}

std::string changed_config(const Checkpoint& source, const Packing& packing) {
  const JsonObject config = read_config(source.folder());
  if (packing.parts.empty() && !declares_encodings(config)) return {};
  std::string removals = text("{", json_string(kWeightsFileKey), ":", message_for_transformers(packing));
  for (const char* key : kCompressionKeys) removals += text(",", json_string(key), ":null");
  std::string plain = config.patched(JsonObject::parse(removals + "}", kConfigName));
  if (packing.config.empty()) return plain;
  const std::string addition = text("{", json_string(kCompressionKeys.front()), ":", packing.config, "}");
  return JsonObject::parse(plain, kConfigName).patched(JsonObject::parse(addition, kConfigName));
}

std::string changed_index(const Checkpoint& source, const Packing& packing) {
  if (packing.parts.empty() && source.encoded_bytes() == 0) return {};
  std::string entries;
  for (const SafetensorsFile& shard : source.files()) {
    const std::string file = json_string(shard.file.path().filename().string());
    for (const TensorInfo& tensor : output_tensors(source, shard, packing)) {
      entries += text(entries.empty() ? "" : ",", "\n    ", json_string(tensor.name), ": ", file);
    }
  }
  return text("{\n  \"metadata\": {\"total_size\": ", output_bytes(source, packing), "},\n  \"weight_map\": {", entries,
              "\n  }\n}\n");
}

std::vector<std::byte> transposed(std::span<const std::byte> matrix, std::int64_t rows, std::int64_t columns) {
  const auto width = static_cast<int>(std::ssize(matrix) / (rows * columns));
  std::vector<std::byte> out(matrix.size());
  copy_strided({matrix.data(), columns}, {out.data(), 1, rows}, rows, columns, width);
  return out;
}

void write_or_copy(const fs::path& from, const fs::path& to, const char* name, const std::string& contents) {
  if (contents.empty()) {
    copy_contents(from / name, to / name);
  } else {
    write_new_file(to / name, contents);
  }
}

}  // namespace

void copy_companions(const fs::path& model, const fs::path& tokenizer, const fs::path& to) {
  copy_matching(model, to, kModelFiles);
  copy_matching(tokenizer.empty() ? model : tokenizer, to, kTokenizerFiles);
}

bool has_foreign_experts(const JsonObject& config) {
  return config.is_string(kWeightsFileKey) &&
         config.find<std::string>(kWeightsFileKey).value_or("").starts_with(kForeignExperts);
}

void refuse_existing(const fs::path& target) {
  if (is_listed(target)) {
    // It may be the model itself, so removing it is not suggested.
    throw InvalidArgument(text("the output ", target, " already exists, and is never overwritten; name a new folder"));
  }
}

StagedFolder::StagedFolder(const fs::path& target, std::int64_t bytes) {
  if (target.empty()) throw InvalidArgument("the output's name is empty; name a new folder");
  try {
    target_ = fs::absolute(target);
    if (!target_.has_filename()) target_ = target_.parent_path();
    fs::create_directories(target_.parent_path());
    refuse_existing(target_);  // Only now does a name such as "new/.." resolve.
    const std::uintmax_t free = fs::space(target_.parent_path()).available;
    if (std::cmp_less(free, bytes)) {
      throw Error(text("the output needs ", size_text(bytes), ", but the disk of ", target_.parent_path(), " has ",
                       size_text(static_cast<std::int64_t>(free)), " free; make room or choose another place"));
    }
    do {
      staging_ = text(target_.string(), ".partial-", std::hex, std::random_device()());
    } while (!fs::create_directory(staging_));
  } catch (const fs::filesystem_error& error) {
    throw Error(text("cannot create ", target, ": ", error.code().message(), "; choose another place"));
  }
}

StagedFolder::~StagedFolder() {
  std::error_code ignored;
  if (!staging_.empty()) fs::remove_all(staging_, ignored);
}

void StagedFolder::publish() {
  // Renaming a folder replaces nothing but an empty folder, so an output that appeared meanwhile is safe.
  std::error_code error;
  fs::rename(staging_, target_, error);
  const fs::path finished = std::exchange(staging_, {});
  if (error) {
    throw Error(text("cannot name the output ", target_, ": ", error.message(), "; it is complete in ", finished));
  }
}

CheckpointWriter::CheckpointWriter(const Checkpoint& source, const fs::path& output, const fs::path& tokenizer,
                                   const Packing& packing)
    : source_(&source),
      config_(changed_config(source, packing)),
      index_(changed_index(source, packing)),
      folder_(output, output_bytes(source, packing)) {
  copy_companions(source.folder(), tokenizer, folder_.path());
  for (const SafetensorsFile& shard : source.files()) {
    const std::vector<TensorInfo> tensors = output_tensors(source, shard, packing);
    if (tensors.empty() && source.files().size() > 1) continue;  // It held only parts of other shards' tensors.
    const fs::path name = source.is_sharded() ? shard.file.path().filename() : kWeightsName;
    SafetensorsWriter& writer = shards_.emplace_back(folder_.path() / name, tensors);
    for (const TensorInfo& tensor : tensors) shard_of_[tensor.name] = &writer;
  }
}

void CheckpointWriter::copy(const TensorInfo& tensor, const std::function<void(std::span<const std::byte>)>& check) {
  std::vector<std::byte> bytes;
  const bool transposes = source_->is_transposed_when_plain(tensor.name);
  const std::int64_t piece = transposes ? tensor.shape[1] * tensor.shape[2] : kElementsPerCopy;
  for (std::int64_t first = 0; first < tensor.elements(); first += piece) {
    bytes.resize(std::min(piece, tensor.elements() - first) * tensor.type.bytes);
    source_->read_stored(tensor.name, first, bytes);
    if (transposes) bytes = transposed(bytes, tensor.shape[1], tensor.shape[2]);
    if (check) check(bytes);
    write(tensor.name, bytes);
  }
}

void CheckpointWriter::copy_card() const {
  const fs::path card = source_->folder() / kCardName;
  if (std::error_code ignored; fs::is_regular_file(card, ignored)) copy_contents(card, folder_.path() / kCardName);
}

std::int64_t CheckpointWriter::publish() {
  std::int64_t bytes = 0;
  for (const SafetensorsWriter& shard : shards_) bytes += shard.finish();
  if (source_->is_sharded()) write_or_copy(source_->folder(), folder_.path(), kIndexName, index_);
  // The config comes last: without it, nothing loads the folder that a killed process leaves behind.
  write_or_copy(source_->folder(), folder_.path(), kConfigName, config_);
  folder_.publish();
  return bytes;
}

}  // namespace halfweight
