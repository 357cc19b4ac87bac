#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/safetensors_writer.h"

namespace halfweight {

/// Copies a model's other files into the folder `to`, replacing files of the same name. The generation config, custom
/// code and licence files come from `model`. The tokenizer and the chat templates come from `tokenizer`, or from
/// `model` if that is empty.
void copy_companions(const std::filesystem::path& model, const std::filesystem::path& tokenizer,
                     const std::filesystem::path& to);

/// Refuses an output whose name is taken.
void refuse_existing(const std::filesystem::path& target);

/// A folder that appears whole or not at all. It is built under a temporary name beside its target, and is removed
/// unless it is published.
class StagedFolder : Immovable {
 public:
  /// Refuses a `target` that exists, and one whose disk has less than `bytes` free.
  StagedFolder(const std::filesystem::path& target, std::int64_t bytes);
  ~StagedFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return staging_; }
  void publish();

 private:
  std::filesystem::path target_;
  std::filesystem::path staging_;
};

/// The tensors to write encoded, or under other names. `parts` maps each one's name to the tensors that replace it.
struct Packing {
  std::map<std::string, std::vector<TensorInfo>> parts;
  /// The JSON of the `quantization_config` that describes them, if any is encoded.
  std::string config;
  /// Marks the config so that transformers refuses the output. It is for an encoding that transformers would skip.
  bool stops_transformers = false;
  /// Does the same for a layout of experts that transformers would skip.
  bool has_foreign_experts = false;
};

/// Whether a model was written with `Packing::has_foreign_experts`.
bool has_foreign_experts(const JsonObject& config);

/// Writes a model folder like `source`, with new values for its tensors: the same shards, config, tokenizer, chat
/// template, custom code and licence files. Every tensor that `packing` does not list is written plain, however
/// `source` encodes it.
class CheckpointWriter {
 public:
  /// The tokenizer's files and the chat templates come from the folder `tokenizer`, unless that is empty.
  CheckpointWriter(const Checkpoint& source, const std::filesystem::path& output,
                   const std::filesystem::path& tokenizer = {}, const Packing& packing = {});

  /// Writes a tensor's bytes, or the next piece of them. Threads may write different tensors at once.
  void write(const std::string& name, std::span<const std::byte> bytes) { shard_of_.at(name)->write(name, bytes); }
  /// Writes a tensor as the source has it, a piece at a time. `check` sees each piece first, and may throw.
  void copy(const TensorInfo& tensor, const std::function<void(std::span<const std::byte>)>& check = {});
  /// Copies the source's model card, if it has one. Use it only if the output is the same model as the source.
  void copy_card() const;
  /// Makes the output appear, once every tensor is written. Returns the size of its weight files.
  std::int64_t publish();

 private:
  const Checkpoint* source_;
  /// The output's config and index. Each is empty if the source's file can be copied unchanged.
  std::string config_;
  std::string index_;
  StagedFolder folder_;
  std::deque<SafetensorsWriter> shards_;
  std::map<std::string, SafetensorsWriter*> shard_of_;
};

}  // namespace halfweight
