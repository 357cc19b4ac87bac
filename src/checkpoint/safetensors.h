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
  /// From the start of the file. An encoded tensor that a `Checkpoint` lists has none.
  std::int64_t offset = 0;
};

/// A file whose tensors are known to fill it exactly, with no overlap.
struct SafetensorsFile {
  explicit SafetensorsFile(const std::filesystem::path& path);

  InputFile file;
  /// By rising offset.
  std::vector<StoredTensor> tensors;
};

}  // namespace halfweight
