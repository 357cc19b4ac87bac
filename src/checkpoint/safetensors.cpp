#include "checkpoint/safetensors.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "checkpoint/json.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

constexpr std::int64_t kLengthBytes = sizeof(std::uint64_t);
constexpr std::size_t kMaxDimensions = 16;

std::int64_t header_length(const InputFile& file) {
  if (file.size() < kLengthBytes) {
    throw Error(text(file.path(), " is truncated: it has only ", file.size(), " bytes", kDownloadAgain));
  }
  std::uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kMaxJsonBytes) {
    throw Error(text(file.path(), " is not a safetensors file: its header would have ", length,
                     " bytes, past the limit of ", size_text(kMaxJsonBytes), kDownloadAgain));
  }
  if (std::cmp_greater(length, file.size() - kLengthBytes)) {
    throw Error(text(file.path(), " is truncated: it ends inside its header", kDownloadAgain));
  }
  return static_cast<std::int64_t>(length);
}

// Whether the shape has no negative size, and the tensor's size in bytes fits 64 bits.
bool is_possible(const TensorInfo& info) {
  std::int64_t bytes = info.type.bytes;
  return info.shape.size() <= kMaxDimensions && std::ranges::none_of(info.shape, [&](std::int64_t size) {
           return size < 0 || __builtin_mul_overflow(bytes, size, &bytes);
         });
}

StoredTensor read_entry(const JsonObject& header, const std::string& name, std::int64_t data_start) {
  const JsonObject entry = header.object(name);
  const std::optional<ElementType> type = find_element_type(entry.get<std::string>("dtype"));
  if (!type) entry.refuse("dtype", "which halfweight cannot read; use another release of the model");
  TensorInfo info{.name = name, .type = *type, .shape = entry.get<std::vector<std::int64_t>>("shape")};
  if (!is_possible(info)) entry.refuse("shape", text("which no tensor can have", kDownloadAgain));
  const auto range = entry.get<std::vector<std::int64_t>>("data_offsets");
  if (range.size() != 2 || range[0] < 0 || range[1] - range[0] != info.bytes()) {
    entry.refuse("data_offsets", text("but the tensor's shape and type take ", info.bytes(), " bytes", kDownloadAgain));
  }
  return {.info = std::move(info), .offset = data_start + range[0]};
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : file(path) {
  const std::int64_t length = header_length(file);
  const JsonObject header = JsonObject::parse(file.characters(kLengthBytes, length), text("the header of ", path));
  std::int64_t end = kLengthBytes + length;
  for (const std::string& name : header.keys()) {
    if (name != "__metadata__") tensors.push_back(read_entry(header, name, end));
  }
  std::ranges::sort(tensors, {},
                    [](const StoredTensor& tensor) { return std::pair(tensor.offset, tensor.info.bytes()); });

  for (const StoredTensor& tensor : tensors) {
    if (tensor.offset != end) {
      throw Error(text(path, " is inconsistent: tensor ", shown(tensor.info.name),
                       tensor.offset < end ? " overlaps the one before it" : " follows a gap", kDownloadAgain));
    }
    end += tensor.info.bytes();
  }
  if (end != file.size()) {
    throw Error(text(path, end > file.size() ? " is truncated" : " is too long", ": it has ", file.size(),
                     " bytes, but its header describes ", end, kDownloadAgain));
  }
}

}  // namespace halfweight
