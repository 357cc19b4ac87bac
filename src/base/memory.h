// The host's memory: how much is free, and large arrays in it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

namespace halfweight {

/// The bytes that this process can still take without swapping: the system's available memory, or less where a
/// control group limits it. `root` holds `proc` and `sys`.
std::int64_t free_memory(const std::filesystem::path& root = "/");

/// Throws `OutOfMemory` unless `bytes` are free. The message reads "not enough memory for <what>: ...; <remedy>".
void require_memory(std::int64_t bytes, std::string_view what, std::string_view remedy);

/// Huge pages speed up long reads, but commit 2 MB at the first touch.
enum class Paging : std::uint8_t { kSmall, kHuge };

struct Unmap {
  std::size_t bytes = 0;
  void operator()(void* address) const;
};
using Mapping = std::unique_ptr<void, Unmap>;

Mapping map_zeros(std::size_t bytes, Paging paging);
/// Unmaps the pages after the first `bytes`.
void shrink_mapping(Mapping& mapping, std::size_t bytes);

/// A page-aligned array of zeros that takes memory only where it has been written.
template <typename T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::int64_t count, Paging paging = Paging::kSmall)
      : mapping_(map_zeros(count * sizeof(T), paging)) {}

  [[nodiscard]] T* data() { return static_cast<T*>(mapping_.get()); }
  [[nodiscard]] const T* data() const { return static_cast<const T*>(mapping_.get()); }
  void shrink(std::int64_t count) { shrink_mapping(mapping_, count * sizeof(T)); }

 private:
  Mapping mapping_;
};

}  // namespace halfweight
