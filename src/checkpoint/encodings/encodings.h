// An encoding is a way in which checkpoints store one tensor as several others, its parts. Each has a reader in this
// folder or in ../quantized, which gives an `EncodedTensor` for each set of parts that it finds.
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

class EncodedTensor;

/// A tensor as it is stored in a file. The file must outlive this object.
struct Part {
  TensorInfo info;
  const InputFile* file = nullptr;
  std::int64_t offset = 0;
  /// Set if the part is itself encoded, as quantized levels with a bitmask are. Only whole rows can then be read.
  std::shared_ptr<const EncodedTensor> encoded;

  /// Fills `out` with the elements from `first` on.
  void read(std::int64_t first, std::span<std::byte> out) const;
  [[nodiscard]] std::vector<std::byte> elements(std::int64_t first, std::int64_t count) const;
  /// All elements of a part whose type is I32 or I64.
  [[nodiscard]] std::vector<std::int64_t> integers() const;
  /// Refuses the part by name unless it has the type and shape that the other parts of its tensor call for.
  void require(ElementType type, const std::vector<std::int64_t>& shape) const;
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

  /// Whether it holds experts whose matrices a checkpoint without this encoding would have transposed.
  [[nodiscard]] virtual bool is_transposed_when_plain() const { return false; }

  /// Fills `out` with whole rows, from `first_row` on. Thread-safe and single-threaded.
  virtual void expand(std::int64_t first_row, std::span<std::byte> out) const = 0;

 protected:
  EncodedTensor(TensorInfo info, const InputFile* file) : info_(std::move(info)), file_(file) {}

 private:
  TensorInfo info_;
  const InputFile* file_;
};

/// Takes the parts of every tensor that is stored with a mask out of `parts`. One that holds quantized levels is put
/// back as a single part, for the reader of its quantized matrix.
std::vector<std::unique_ptr<EncodedTensor>> take_sparse_tensors(Parts& parts);

/// The module that a tensor named `MODULE.PARAMETER` belongs to.
std::string module_of(const std::string& tensor);

/// Removes and returns the part `name`. If it is missing, the error says that the part `companion` needs it.
Part take_part(Parts& parts, const std::string& name, const std::string& companion);

}  // namespace halfweight
