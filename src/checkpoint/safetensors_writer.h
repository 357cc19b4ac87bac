#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>

#include "checkpoint/file.h"
#include "checkpoint/tensor.h"

namespace halfweight {

/// Writes a new safetensors file. The header is written first, so tensors can be streamed to it in any order.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::filesystem::path& path, std::span<const TensorInfo> tensors);

  /// Writes a tensor's bytes, or the next piece of them.
  void write(const std::string& name, std::span<const std::byte> bytes);
  /// Checks that every tensor is whole, waits for the disk, and returns the size of the file.
  std::int64_t finish() const;  // NOLINT(modernize-use-nodiscard)

 private:
  struct Unwritten {
    std::int64_t begin = 0;
    std::int64_t end = 0;
  };
  NewFile file_;
  std::map<std::string, Unwritten> unwritten_;
  std::int64_t data_start_ = 0;
  std::int64_t data_bytes_ = 0;
};

}  // namespace halfweight
