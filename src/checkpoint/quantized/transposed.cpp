#include "checkpoint/quantized/transposed.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/portable.h"
#include "checkpoint/quantized/part_cache.h"

namespace halfweight {

TransposedParts::TransposedParts(Parts& parts, const std::string& module)
    : levels(take_part(parts, module + ".qweight", module + ".scales")),
      zero_points(take_part(parts, module + ".qzeros", levels.info.name)),
      scales(take_part(parts, module + ".scales", levels.info.name)) {
  scales.info.require_float();
}

Extent TransposedParts::grid() const {
  const Extent stored = matrix_extent(scales);
  return {stored.columns, stored.rows};
}

TransposedTensor::TransposedTensor(TensorInfo info, TransposedParts parts, std::shared_ptr<PartCache> cache)
    : QuantizedTensor(std::move(info), parts.levels.file), parts_(std::move(parts)), cache_(std::move(cache)) {}

void TransposedTensor::read_levels(std::int64_t first_row, std::int64_t rows, std::span<std::uint8_t> out) const {
  constexpr std::int64_t kTileWords = 32;
  const std::shared_ptr<const std::byte> levels = cache_->read(parts_.levels);
  const LevelType type = quantization().type;
  const std::int64_t width = columns();
  const std::int64_t tile_columns = kTileWords * levels_per_word(type);
  const std::int64_t end_row = first_row + rows;

  std::array<WordColumn, kTileWords> tile{};
  std::array<std::uint32_t, kTileWords> line{};
  for (std::int64_t top = first_row / 8 * 8; top < end_row; top += kTileRows) {
    const std::int64_t bottom = std::min(top + kTileRows, end_row);
    for (std::int64_t left = 0; left < width; left += tile_columns) {
      const std::int64_t count = std::min(tile_columns, width - left);
      for (std::int64_t i = 0; i * levels_per_word(type) < count; ++i) {
        gather(levels.get(), (left / levels_per_word(type)) + i, top, bottom - top, tile[i]);
      }
      for (std::int64_t row = std::max(top, first_row); row < bottom; ++row) {
        for (std::int64_t i = 0; i < kTileWords; ++i) line[i] = tile[i][row - top];
        unpack_levels(std::as_bytes(std::span(line)).data(), type,
                      out.subspan(((row - first_row) * width) + left, count));
      }
    }
  }
}

void TransposedTensor::read_scales(std::int64_t first_row, std::int64_t rows, std::span<float> out) const {
  const TensorInfo& stored = parts_.scales.info;
  const std::shared_ptr<const std::byte> scales = cache_->read(parts_.scales);
  const std::int64_t count = groups();
  std::vector<float> column(rows);
  for (std::int64_t group = 0; group < count; ++group) {
    const std::int64_t first = (group * stored.shape.back()) + first_row;
    convert(stored, std::span(scales.get() + (first * stored.type.bytes), rows * stored.type.bytes), column);
    for (std::int64_t row = 0; row < rows; ++row) out[(row * count) + group] = column[row];
  }
}

void TransposedTensor::read_zero_points(std::int64_t first_row, std::int64_t rows, std::span<std::uint8_t> out) const {
  const std::shared_ptr<const std::byte> stored = cache_->read(parts_.zero_points);
  const std::int64_t per_word = levels_per_word(quantization().type);
  const std::int64_t first_word = first_row / per_word;
  const std::int64_t count = groups();
  std::vector<std::uint32_t> words(ceil_div(first_row + rows, per_word) - first_word);
  std::vector<std::uint8_t> column(words.size() * per_word);
  for (std::int64_t group = 0; group < count; ++group) {
    const std::int64_t first = (group * parts_.zero_points.info.shape.back()) + first_word;
    std::memcpy(words.data(), stored.get() + (first * kStoredInt32.bytes), words.size() * kStoredInt32.bytes);
    for (std::uint32_t& word : words) word = decode_zero_points(word);
    unpack_levels(std::as_bytes(std::span(words)).data(), quantization().type, column);
    const std::uint8_t* wanted = &column[first_row % per_word];
    for (std::int64_t row = 0; row < rows; ++row) out[(row * count) + group] = wanted[row];
  }
}

}  // namespace halfweight
