#include "checkpoint/safetensors_writer.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "base/portable.h"
#include "base/text.h"
#include "checkpoint/json.h"
#include "halfweight/error.h"

namespace halfweight {

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, std::span<const TensorInfo> tensors)
    : file_(path) {
  // With the widest types first and the header padded, every tensor is aligned for readers that map the file.
  std::vector<TensorInfo> ordered(tensors.begin(), tensors.end());
  std::ranges::stable_sort(ordered, std::greater(), [](const TensorInfo& tensor) { return tensor.type.bytes; });

  std::string header = R"({"__metadata__":{"format":"pt"})";  // transformers 4 requires it.
  for (const TensorInfo& tensor : ordered) {
    const Unwritten range{.begin = data_bytes_, .end = data_bytes_ + tensor.bytes()};
    header += text(",", json_string(tensor.name), R"(:{"dtype":")", tensor.type.name, R"(","shape":)",
                   shape_text(tensor.shape), R"(,"data_offsets":[)", range.begin, ",", range.end, "]}");
    unwritten_[tensor.name] = range;
    data_bytes_ = range.end;
  }
  header += '}';
  const std::uint64_t length = round_up(header.size(), sizeof(std::uint64_t));
  header.resize(length, ' ');

  file_.write(0, std::as_bytes(std::span(&length, 1)));
  file_.write(sizeof(length), std::as_bytes(std::span(header)));
  data_start_ = static_cast<std::int64_t>(sizeof(length) + length);
}

void SafetensorsWriter::write(const std::string& name, std::span<const std::byte> bytes) {
  Unwritten& range = unwritten_.at(name);
  if (std::ssize(bytes) > range.end - range.begin) throw Error(text("too many bytes for tensor ", shown(name)));
  file_.write(data_start_ + range.begin, bytes);
  range.begin += std::ssize(bytes);
}

std::int64_t SafetensorsWriter::finish() const {
  for (const auto& [name, range] : unwritten_) {
    if (range.begin != range.end) throw Error(text("tensor ", shown(name), " was not written in full"));
  }
  file_.sync();
  return data_start_ + data_bytes_;
}

}  // namespace halfweight
