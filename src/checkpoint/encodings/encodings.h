// An encoding is a way in which checkpoints store one tensor as several others, its parts. Each has a reader in this
// folder, which `take_encoded_tensors` calls, and which gives an `EncodedTensor` for each set of parts that it finds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/interface.h"
#include "checkpoint/file.h"
#include "checkpoint/json.h"
#include "checkpoint/tensor.h"

namespace halfweight {

/// A tensor as it is stored in a file. The file must outlive this object.
struct Part {
  TensorInfo info;
  const InputFile* file = nullptr;
  std::int64_t offset = 0;

  [[nodiscard]] std::vector<std::byte> elements(std::int64_t first, std::int64_t count) const {
    std::vector<std::byte> bytes(count * info.type.bytes);
    file->read(offset + (first * info.type.bytes), bytes);
    return bytes;
  }
};
using Parts = std::map<std::string, Part>;

/// A tensor that is stored as parts. Their shapes and types are checked up front, and their values as they are read.
class EncodedTensor : public Interface {
 public:
  /// Describes the plain tensor that the parts stand for, which has at least one element.
  [[nodiscard]] const TensorInfo& info() const { return info_; }
  [[nodiscard]] std::int64_t columns() const { return info_.shape.back(); }
  /// The file that holds its values.
  [[nodiscard]] const InputFile* file() const { return file_; }

  /// Fills `out` with whole rows, from `first_row` on. Thread-safe and single-threaded.
  virtual void expand(std::int64_t first_row, std::span<std::byte> out) const = 0;

 protected:
  EncodedTensor(TensorInfo info, const InputFile* file) : info_(std::move(info)), file_(file) {}

 private:
  TensorInfo info_;
  const InputFile* file_;
};

/// Refuses a config whose member `key` describes weights in an encoding that has no reader.
void check_encoding(const JsonObject& config, const std::string& key);

/// Takes the parts of every encoded tensor out of `parts`, which leaves the plain tensors.
std::vector<std::unique_ptr<EncodedTensor>> take_encoded_tensors(Parts& parts);

/// Removes and returns the part `name`. If it is missing, the error says that the part `companion` needs it.
Part take_part(Parts& parts, const std::string& name, const std::string& companion);

}  // namespace halfweight
