#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace halfweight {

/// These limits are far above real configs, indexes and safetensors headers. The index of a large quantized mixture of
/// experts reaches about 15 MB, and a config five levels.
inline constexpr std::int64_t kMaxJsonBytes = 64'000'000;
inline constexpr int kMaxJsonDepth = 64;

/// An object from a JSON file. A member that is not what its reader expects is an `Error` naming file, key and value.
class JsonObject {
 public:
  /// `origin` names the text in messages.
  static JsonObject parse(std::string_view json, std::string origin);
  static JsonObject read(const std::filesystem::path& path);

  /// Returns this object with the members of the JSON text `defaults` standing in for those that it lacks.
  /// Defaults that it has already come first.
  [[nodiscard]] JsonObject with_defaults(std::string_view defaults) const;
  [[nodiscard]] bool has_default(const std::string& key) const;

  /// Whether the file has the key, even with null.
  [[nodiscard]] bool contains(const std::string& key) const;
  /// Whether the key holds something other than null, false, {} or [].
  [[nodiscard]] bool is_set(const std::string& key) const;
  [[nodiscard]] bool is_string(const std::string& key) const;
  [[nodiscard]] std::vector<std::string> keys() const;
  /// A member that is an object. It is empty if the key is absent or null.
  [[nodiscard]] JsonObject object(const std::string& key) const;

  /// A member's value, or nothing if it is absent or null. `T` is `bool`, `std::int64_t`, `double`, `std::string`, or a
  /// vector of one of the last three. Where a vector is asked for, a lone value counts as a list of one.
  template <typename T>
  [[nodiscard]] std::optional<T> find(const std::string& key) const;

  template <typename T>
  [[nodiscard]] T get(const std::string& key) const {
    std::optional<T> value = find<T>(key);
    if (!value) refuse(key, "but it is required; correct the file or download the model again");
    return *std::move(value);
  }

  /// A whole number from `least` to `most`, required unless there is a `fallback`.
  [[nodiscard]] int integer(const std::string& key, int least, int most, std::optional<int> fallback = {}) const;
  /// A number above zero that float32 can hold, required unless there is a `fallback`.
  [[nodiscard]] double positive(const std::string& key, std::optional<double> fallback = {}) const;

  /// The object as the text of a file, after `patch` is merged into it by RFC 7386: null removes a member.
  [[nodiscard]] std::string patched(const JsonObject& patch) const;

  /// Throws "FILE: KEY is VALUE, PROBLEM".
  [[noreturn]] void refuse(const std::string& key, std::string_view problem) const;

 private:
  struct Node;
  explicit JsonObject(std::shared_ptr<const Node> node) : node_(std::move(node)) {}

  std::shared_ptr<const Node> node_;
};

/// A JSON string literal.
std::string json_string(std::string_view value);

/// A name from a file as a message may show it: quoted, on one line, without control characters, and not too long.
std::string shown(std::string_view name);

}  // namespace halfweight
