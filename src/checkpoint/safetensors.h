// A safetensors file is the length of a JSON header as 8 bytes, that header, and the tensors' bytes end to end.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "checkpoint/file.h"
#include "checkpoint/tensor.h"

namespace halfweight {

struct StoredTensor {
  TensorInfo info;
  /// In bytes from the start of the file. It is unused for an encoded tensor that a `Checkpoint` lists.
  std::int64_t offset = 0;
};

/// An open safetensors file. The constructor checks that its tensors fill it exactly, with no overlap.
struct SafetensorsFile {
  explicit SafetensorsFile(const std::filesystem::path& path);

  InputFile file;
  /// Sorted by offset.
  std::vector<StoredTensor> tensors;
};

}  // namespace halfweight
