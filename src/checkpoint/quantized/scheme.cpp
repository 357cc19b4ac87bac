#include "checkpoint/quantized/scheme.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <climits>

#include "base/portable.h"
#include "base/text.h"
#include "checkpoint/file.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

std::int64_t count_blocks(std::int64_t length, std::int64_t block) { return block == 0 ? 1 : ceil_div(length, block); }

}  // namespace

LevelType read_integer_type(const JsonObject& config, const std::string& key, std::optional<int> fallback) {
  const double bits = fallback ? config.find<double>(key).value_or(*fallback) : config.get<double>(key);
  if (bits != 4 && bits != 8) config.refuse(key, kNoReader);
  return bits == 4 ? LevelType::kInt4 : LevelType::kInt8;
}

int read_group_size(const JsonObject& config, const std::string& key, int fallback) {
  return std::max(config.integer(key, -1, INT_MAX, fallback), 0);
}

Scheme read_block_scheme(const JsonObject& config, const std::string& key, LevelType type) {
  const auto block = config.get<std::vector<std::int64_t>>(key);
  if (block.size() != 2 || std::ranges::min(block) < 1 || std::ranges::max(block) > INT_MAX) {
    config.refuse(key, "but it must be a block's rows and columns; correct the file or download the model again");
  }
  return {.type = type, .block_rows = static_cast<int>(block[0]), .group_size = static_cast<int>(block[1])};
}

std::string read_name(const JsonObject& config, const std::string& key, const std::string& fallback) {
  std::string name = config.find<std::string>(key).value_or(fallback);
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return name;
}

Scheme match_scheme(const QuantizationConfig& config, std::initializer_list<LevelType> types, Extent matrix,
                    Extent grid, const TensorInfo& scales) {
  const auto refuse = [&](std::string_view count) {
    return Error(text("tensor ", shown(scales.name), " has shape ", shape_text(scales.shape), ", which fits ", count,
                      " of the config's quantization schemes for its ", bits_of(*types.begin()), "-bit matrix of ",
                      shape_text(std::array{matrix.rows, matrix.columns}), kCheckConfig));
  };
  std::optional<Scheme> found;
  for (Scheme scheme : config.schemes) {
    if (std::ranges::count(types, scheme.type) == 0 || count_blocks(matrix.rows, scheme.block_rows) != grid.rows ||
        count_blocks(matrix.columns, scheme.group_size) != grid.columns) {
      continue;
    }
    if (grid.rows == 1) scheme.block_rows = 0;
    if (grid.columns == 1) scheme.group_size = 0;
    if (!found) found = scheme;
    if (found->block_rows != scheme.block_rows || found->group_size != scheme.group_size) throw refuse("more than one");
    // Levels that are stored one to a byte mean the same at either width, so the wider type is always right.
    if (scheme.type == LevelType::kInt8) found->type = scheme.type;
    found->needs_zero_points &= scheme.needs_zero_points;
    found->needs_group_index &= scheme.needs_group_index;
  }
  if (!found) throw refuse("none");
  return *found;
}

}  // namespace halfweight
