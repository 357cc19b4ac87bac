#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/json.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/tensor_source.h"

namespace halfweight {

inline constexpr const char* kConfigName = "config.json";
inline constexpr const char* kGenerationConfigName = "generation_config.json";
inline constexpr const char* kWeightsName = "model.safetensors";
inline constexpr const char* kIndexName = "model.safetensors.index.json";

/// The config of a model folder. Refuses one that describes quantized or compressed weights.
JsonObject read_config(const std::filesystem::path& folder);
/// The folder's generation config, or an empty object if it has none.
JsonObject read_generation_config(const std::filesystem::path& folder);

/// The weights of a model folder: one safetensors file, or the shards that an index names.
class Checkpoint : public TensorSource {
 public:
  explicit Checkpoint(std::filesystem::path folder);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] const std::vector<SafetensorsFile>& files() const { return files_; }

  [[nodiscard]] bool contains(const std::string& name) const { return places_.contains(name); }
  /// Refuses a missing tensor by name.
  [[nodiscard]] const TensorInfo& info(const std::string& name) const { return place(name).tensor->info; }
  /// `count` elements of a tensor, from `first` on, as they are stored.
  [[nodiscard]] std::span<const std::byte> stored(const std::string& name, std::int64_t first,
                                                  std::int64_t count) const;
  /// Takes what was read so far out of this process's resident memory.
  void release_pages() const;

  void read_rows(const std::string& name, std::int64_t first_row, DType dtype, std::span<Half> out) const override;
  [[nodiscard]] std::vector<float> read_vector(const std::string& name) const override;

 private:
  struct Place {
    const MappedFile* file = nullptr;
    const StoredTensor* tensor = nullptr;
  };
  void open_shards();
  void list_tensors();
  [[nodiscard]] const Place& place(const std::string& name) const;

  std::filesystem::path folder_;
  std::vector<SafetensorsFile> files_;
  std::map<std::string, Place> places_;
};

}  // namespace halfweight
