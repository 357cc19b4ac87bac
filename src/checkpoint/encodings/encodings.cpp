#include "checkpoint/encodings/encodings.h"

#include "base/text.h"
#include "checkpoint/encodings/bitmask.h"
#include "checkpoint/encodings/masked.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

// The names that end in `suffix`, without it.
std::vector<std::string> stems(const Parts& parts, std::string_view suffix) {
  std::vector<std::string> found;
  for (const auto& [name, part] : parts) {
    if (name.ends_with(suffix)) found.push_back(name.substr(0, name.size() - suffix.size()));
  }
  return found;
}

}  // namespace

void Part::read(std::int64_t first, std::span<std::byte> out) const {
  if (encoded) {
    encoded->expand(first / encoded->columns(), out);
  } else {
    file->read(offset + (first * info.type.bytes), out);
  }
}

std::vector<std::byte> Part::elements(std::int64_t first, std::int64_t count) const {
  std::vector<std::byte> bytes(count * info.type.bytes);
  read(first, bytes);
  return bytes;
}

std::vector<std::int64_t> Part::integers() const {
  const auto read_as = [&]<typename Integer>(std::vector<Integer> numbers) {
    read(0, std::as_writable_bytes(std::span(numbers)));
    return std::vector<std::int64_t>(numbers.begin(), numbers.end());
  };
  return info.type == kStoredInt32 ? read_as(std::vector<std::int32_t>(info.elements()))
                                   : read_as(std::vector<std::int64_t>(info.elements()));
}

void Part::require(ElementType type, const std::vector<std::int64_t>& shape) const {
  if (info.type == type && info.shape == shape) return;
  throw Error(text("tensor ", shown(info.name), " is ", info.type.name, " ", shape_text(info.shape),
                   ", but the other parts of its weight call for ", type.name, " ", shape_text(shape), kDownloadAgain));
}

std::string module_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }

std::vector<std::unique_ptr<EncodedTensor>> take_sparse_tensors(Parts& parts) {
  std::vector<std::unique_ptr<EncodedTensor>> tensors;
  for (const std::string& stem : stems(parts, ".compressed")) {
    std::unique_ptr<EncodedTensor> tensor = take_bitmask_tensor(parts, stem);
    const TensorInfo info = tensor->info();
    if (parts.contains(info.name + "_scale") && !parts.contains(info.name)) {
      parts[info.name] = {.info = info, .file = tensor->file(), .encoded = std::move(tensor)};
    } else {
      info.require_float();
      tensors.push_back(std::move(tensor));
    }
  }
  restore_tied_original(parts);
  for (const std::string parameter : {"weight", "bias"}) {
    for (const std::string& stem : stems(parts, parameter + "_orig")) {
      tensors.push_back(take_masked_tensor(parts, stem + parameter));
    }
  }
  return tensors;
}

Part take_part(Parts& parts, const std::string& name, const std::string& companion) {
  auto node = parts.extract(name);
  if (!node)
    throw Error(text("the checkpoint has tensor ", shown(companion), " but not ", shown(name), kDownloadAgain));
  return std::move(node.mapped());
}

}  // namespace halfweight
