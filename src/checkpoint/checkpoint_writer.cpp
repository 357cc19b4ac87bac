#include "checkpoint/checkpoint_writer.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <random>
#include <system_error>
#include <utility>
#include <vector>

#include "base/text.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

namespace fs = std::filesystem;

// How the names of the files that belong with a model begin, in lower case. Other copies of the weights and the model
// card describe the source, so they stay behind.
constexpr auto kModelFiles =
    std::to_array<std::string_view>({"generation_config", "licen", "model_licen", "notice", "copying", "use_policy"});
constexpr const char* kTemplateFolder = "additional_chat_templates";
constexpr auto kTokenizerFiles = std::to_array<std::string_view>(
    {"tokenizer", "special_tokens_map", "added_tokens", "vocab", "merges", "tekken", "chat_template", kTemplateFolder});

bool is_companion(std::string name, std::span<const std::string_view> starts) {
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return std::ranges::any_of(starts, [&](std::string_view start) { return name.starts_with(start); });
}

// Copies the contents, since the source may be a link into a cache.
void copy_contents(const fs::path& from, const fs::path& to) {
  const MappedFile file(from);
  write_new_file(to, file.characters(0, file.size()));
}

void copy_companions(const fs::path& from, const fs::path& to, std::span<const std::string_view> starts) {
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

std::int64_t file_bytes(const Checkpoint& checkpoint) {
  std::int64_t bytes = 0;
  for (const SafetensorsFile& shard : checkpoint.files()) bytes += shard.file.size();
  return bytes;
}

void refuse_existing(const fs::path& target) {
  std::error_code ignored;
  if (fs::exists(fs::symlink_status(target, ignored))) {
    throw InvalidArgument(text("the output ", target, " already exists; remove it or choose another name"));
  }
}

}  // namespace

StagedFolder::StagedFolder(const fs::path& target, std::int64_t bytes) {
  if (target.empty()) throw InvalidArgument("the output's name is empty; name a new folder");
  try {
    target_ = fs::absolute(target);
    if (!target_.has_filename()) target_ = target_.parent_path();
    refuse_existing(target_);
    fs::create_directories(target_.parent_path());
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

CheckpointWriter::CheckpointWriter(const Checkpoint& source, const fs::path& output, const fs::path& tokenizer)
    : source_(&source), folder_(output, file_bytes(source)) {
  copy_companions(source.folder(), folder_.path(), kModelFiles);
  copy_companions(tokenizer.empty() ? source.folder() : tokenizer, folder_.path(), kTokenizerFiles);
  for (const SafetensorsFile& shard : source.files()) {
    std::vector<TensorInfo> tensors;
    tensors.reserve(shard.tensors.size());
    for (const StoredTensor& tensor : shard.tensors) tensors.push_back(tensor.info);
    SafetensorsWriter& writer = shards_.emplace_back(folder_.path() / shard.file.path().filename(), tensors);
    for (const TensorInfo& tensor : tensors) shard_of_[tensor.name] = &writer;
  }
}

std::int64_t CheckpointWriter::publish() {
  std::int64_t bytes = 0;
  for (const SafetensorsWriter& shard : shards_) bytes += shard.finish();
  if (source_->files().front().file.path().filename() != kWeightsName) {
    copy_contents(source_->folder() / kIndexName, folder_.path() / kIndexName);
  }
  // The config comes last: without it, nothing loads the folder that a killed process leaves behind.
  copy_contents(source_->folder() / kConfigName, folder_.path() / kConfigName);
  folder_.publish();
  return bytes;
}

}  // namespace halfweight
