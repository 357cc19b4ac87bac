#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/encodings/encodings.h"
#include "checkpoint/json.h"
#include "checkpoint/quantized/forms.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/tensor_source.h"

namespace halfweight {

inline constexpr const char* kGenerationConfigName = "generation_config.json";
inline constexpr const char* kWeightsName = "model.safetensors";
inline constexpr const char* kIndexName = "model.safetensors.index.json";
inline constexpr const char* kCardName = "README.md";

/// Reads a model folder's config. Refuses a config that describes weights in an encoding that has no reader. Also
/// refuses a folder with a LoRA adapter, since running the base weights without it would be the wrong model.
JsonObject read_config(const std::filesystem::path& folder);
/// Whether a config from `read_config` says that the model is quantized, or that tensors are stored with bitmasks.
bool declares_encodings(const JsonObject& config);
/// The folder's generation config, or an empty object if it has none.
JsonObject read_generation_config(const std::filesystem::path& folder);

/// The weights of a model folder: one safetensors file, or the shards that an index names. An encoded tensor
/// appears as the one plain tensor that its parts stand for.
class Checkpoint : public TensorSource {
 public:
  explicit Checkpoint(std::filesystem::path folder);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  /// An encoded tensor is listed at the end of the file that holds its values, and its parts are not listed.
  [[nodiscard]] const std::vector<SafetensorsFile>& files() const { return files_; }
  /// Whether an index names the files.
  [[nodiscard]] bool is_sharded() const { return is_sharded_; }
  /// Every tensor, file by file.
  [[nodiscard]] std::vector<const TensorInfo*> tensors() const;
  /// The bytes that all encoded tensors take in the files.
  [[nodiscard]] std::int64_t encoded_bytes() const { return encoded_bytes_; }
  /// Whether any matrix is quantized.
  [[nodiscard]] bool is_quantized() const;
  /// Refuses a quantized checkpoint on behalf of a `command` that needs plain weights.
  void require_unquantized(std::string_view command) const;
  /// The same, but it accepts MXFP4: gpt-oss was trained in that format and has no better release.
  void require_original_weights(std::string_view command) const;

  [[nodiscard]] bool contains(const std::string& name) const { return places_.contains(name); }
  [[nodiscard]] const TensorInfo& info(const std::string& name) const override { return place(name).tensor->info; }
  [[nodiscard]] bool is_encoded(const std::string& name) const { return place(name).encoded != nullptr; }
  /// See `EncodedTensor::is_transposed_when_plain`.
  [[nodiscard]] bool is_transposed_when_plain(const std::string& name) const {
    return is_encoded(name) && place(name).encoded->is_transposed_when_plain();
  }
  /// Fills `out` with a tensor's elements from `first` on, in the type that `info` gives. Runs on all threads.
  void read_stored(const std::string& name, std::int64_t first, std::span<std::byte> out) const;
  /// A whole tensor, in the type that `info` gives.
  [[nodiscard]] std::vector<std::byte> read_stored(const std::string& name) const;

  void read_rows(const std::string& name, std::int64_t first_row, DType dtype, std::span<Half> out) const override;
  [[nodiscard]] QuantizedRows read_quantized(const std::string& name, std::int64_t first_row,
                                             std::int64_t rows) const override;
  [[nodiscard]] std::vector<float> read_vector(const std::string& name) const override;

 private:
  struct Place {
    const InputFile* file = nullptr;
    const StoredTensor* tensor = nullptr;
    const EncodedTensor* encoded = nullptr;
    /// The same object as `encoded`, if that is quantized.
    const QuantizedTensor* quantized = nullptr;

    /// Whether `read` can give elements of this type. A quantized tensor can give any type of weights.
    [[nodiscard]] bool yields(ElementType type) const { return quantized != nullptr || type == tensor->info.type; }
    /// Fills `out` with the elements from `first` on, on the calling thread alone.
    void read(std::int64_t first, ElementType type, std::span<std::byte> out) const;
    /// How many elements to read at once: few enough to stay in the L2 cache, and whole rows of an encoded tensor.
    [[nodiscard]] std::int64_t piece() const;
  };
  void open_shards();
  void list_tensors();
  void join_parts();
  [[nodiscard]] const Place& place(const std::string& name) const;

  std::filesystem::path folder_;
  std::vector<SafetensorsFile> files_;
  std::map<std::string, Place> places_;
  std::vector<std::unique_ptr<EncodedTensor>> encoded_;
  std::int64_t encoded_bytes_ = 0;
  bool is_sharded_ = false;
};

}  // namespace halfweight
