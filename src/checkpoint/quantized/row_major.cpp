// Quantized matrices that keep the shape of the weight, as compressed-tensors and the FP8 forms store them. With R x C
// weights of B bits, whose scales form a grid of Y x X:
//
//   .weight             I8 or F8_E4M3 [R, C], which may itself be stored with a bitmask; or in its place both of
//   .weight_packed      I32 [R, ceil(C B / 32)], each level plus 2^(B - 1), lowest bits first
//   .weight_shape       I64 [2]
//   .weight_scale       [Y, X], without the sizes that are 1 in some writers. `fp8` with blocks calls it
//                       .weight_scale_inv, but multiplies by it all the same.
//   .weight_zero_point  optional: I8 [Y, X], or I32 [ceil(R B / 32), X], packed like the levels but down each column
//   .weight_g_idx       optional: I32 [C], the group of each column
//
// A tensor of E fused experts has one level a byte and no zero points, and its levels and scales have E as a first
// size.
#include <algorithm>
#include <optional>

#include "base/portable.h"
#include "base/text.h"
#include "checkpoint/quantized/forms.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

// Adds the middle level to signed bytes, which makes them the unsigned levels of `type`.
void make_unsigned(const TensorInfo& tensor, LevelType type, std::span<std::uint8_t> values) {
  const std::uint8_t middle = default_zero_point(type);
  std::uint8_t largest = 0;
  for (std::uint8_t& value : values) {
    value += middle;
    largest = std::max(largest, value);
  }
  if (largest < 2 * middle) return;
  throw Error(
      text("tensor ", shown(tensor.name), " holds a value that does not fit ", bits_of(type), " bits", kCheckConfig));
}

// e4m3 has no infinities, and its NaNs have every bit but the sign set.
void require_no_nan(const TensorInfo& tensor, std::span<const std::uint8_t> codes) {
  std::uint8_t largest = 0;
  for (const std::uint8_t code : codes) largest = std::max<std::uint8_t>(largest, code & 0x7FU);
  if (largest == 0x7F) refuse_non_finite(tensor);
}

class RowMajorTensor final : public QuantizedTensor {
 public:
  RowMajorTensor(TensorInfo info, Part levels, Part scales, Part zero_points, std::int64_t block_rows)
      : QuantizedTensor(std::move(info), levels.file),
        levels_(std::move(levels)),
        scales_(std::move(scales)),
        zero_points_(std::move(zero_points)),
        block_rows_(block_rows) {}

 private:
  void read_levels(std::int64_t first_row, std::int64_t rows, std::span<std::uint8_t> out) const override {
    const LevelType type = quantization().type;
    const std::int64_t stride = levels_.info.shape.back();
    if (levels_.info.type == kStoredInt32) {
      const std::vector<std::byte> packed = levels_.elements(first_row * stride, rows * stride);
      for (std::int64_t row = 0; row < rows; ++row) {
        unpack_levels(&packed[row * stride * kStoredInt32.bytes], type, out.subspan(row * columns(), columns()));
      }
      return;
    }
    levels_.read(first_row * stride, std::as_writable_bytes(out));
    if (type == LevelType::kFp8) {
      require_no_nan(levels_.info, out);
    } else {
      make_unsigned(levels_.info, type, out);
    }
  }

  void read_scales(std::int64_t first_row, std::int64_t rows, std::span<float> out) const override {
    const std::vector<std::byte> stored = read_for_each_row(scales_, block_rows_, first_row, rows);
    convert(scales_.info, stored, out);
  }

  void read_zero_points(std::int64_t first_row, std::int64_t rows, std::span<std::uint8_t> out) const override {
    const LevelType type = quantization().type;
    if (zero_points_.info.type == kStoredInt8) {
      std::ranges::copy(read_for_each_row(zero_points_, block_rows_, first_row, rows),
                        std::as_writable_bytes(out).begin());
      make_unsigned(zero_points_.info, type, out);
      return;
    }
    const std::vector<std::byte> words = read_for_each_row(zero_points_, levels_per_word(type), first_row, rows);
    const std::int64_t count = groups();
    const unsigned mask = (2U * default_zero_point(type)) - 1;
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::int64_t bit = (first_row + row) % levels_per_word(type) * bits_of(type);
      for (std::int64_t i = row * count; i < (row + 1) * count; ++i) {
        out[i] = (std::to_integer<unsigned>(words[(i * kStoredInt32.bytes) + (bit / 8)]) >> (bit % 8)) & mask;
      }
    }
  }

  // `grid` has a row for every `height` rows of the matrix. Returns a copy of that row for each of `rows` rows.
  [[nodiscard]] std::vector<std::byte> read_for_each_row(const Part& grid, std::int64_t height, std::int64_t first_row,
                                                         std::int64_t rows) const {
    const std::int64_t first = first_row / height;
    const std::int64_t row_bytes = groups() * grid.info.type.bytes;
    std::vector<std::byte> stored =
        grid.elements(first * groups(), (ceil_div(first_row + rows, height) - first) * groups());
    if (height == 1) return stored;
    std::vector<std::byte> repeated(rows * row_bytes);
    for (std::int64_t row = 0; row < rows; ++row) {
      std::copy_n(&stored[(((first_row + row) / height) - first) * row_bytes], row_bytes, &repeated[row * row_bytes]);
    }
    return repeated;
  }

  Part levels_;
  Part scales_;
  Part zero_points_;
  std::int64_t block_rows_;
};

Extent grid_of(const Part& scales) {
  scales.info.require_float();
  return scales.info.shape.size() < 2 ? Extent{scales.info.elements(), 1} : matrix_extent(scales);
}

Extent read_extent(const Part& shape) {
  shape.require(shape.info.type == kStoredInt32 ? kStoredInt32 : kStoredInt64, {2});
  const std::vector<std::int64_t> sizes = shape.integers();
  return matrix_extent({.info = {.name = shape.info.name, .shape = sizes}});
}

// Up to 4 columns take one word at either width, so a tie goes to the width that the config has.
LevelType packed_type(const Part& levels, Extent matrix, const QuantizationConfig& config) {
  const auto words = [&](LevelType type) { return ceil_div<std::int64_t>(matrix.columns, levels_per_word(type)); };
  const bool is_int8 = matrix_extent(levels).columns == words(LevelType::kInt8) &&
                       std::ranges::count(config.schemes, LevelType::kInt8, &Scheme::type) > 0;
  const LevelType type = is_int8 ? LevelType::kInt8 : LevelType::kInt4;
  levels.require(kStoredInt32, {matrix.rows, words(type)});
  return type;
}

Scheme scheme_of(const Part& levels, bool is_packed, Extent matrix, const Part& scales,
                 const QuantizationConfig& config) {
  const auto match = [&](std::initializer_list<LevelType> types) {
    return match_scheme(config, types, matrix, grid_of(scales), scales.info);
  };
  if (is_packed) return match({packed_type(levels, matrix, config)});
  if (levels.info.type == kStoredInt8) return match({LevelType::kInt8, LevelType::kInt4});
  if (levels.info.type == kStoredFp8) return match({LevelType::kFp8});
  throw Error(text("tensor ", shown(levels.info.name), " has a scale, but is of type ", levels.info.type.name,
                   " where I8 or F8_E4M3 belongs", kDownloadAgain));
}

// Returns nothing if the matrix is symmetric. Early releases store zero points of 0 for such a matrix too.
std::optional<Part> take_zero_points(Parts& parts, const std::string& name, const Scheme& scheme, Extent matrix,
                                     const Part& scales) {
  if (!scheme.needs_zero_points && !parts.contains(name)) return std::nullopt;
  Part part = take_part(parts, name, scales.info.name);
  const bool is_packed = part.info.type == kStoredInt32 && scheme.needs_zero_points;
  if (!is_packed && part.info.elements() == scales.info.elements() && is_filled_with(part, 0)) return std::nullopt;
  if (scheme.type == LevelType::kFp8)
    throw Error(text("tensor ", shown(name), " gives FP8 weights a zero point, ", kNoReader));
  if (part.info.type == kStoredInt32 && grid_of(scales).rows == matrix.rows) {
    const auto words = ceil_div<std::int64_t>(matrix.rows, levels_per_word(scheme.type));
    part.require(kStoredInt32, {words, grid_of(scales).columns});
  } else {
    part.require(kStoredInt8, scales.info.shape);
  }
  return part;
}

std::string scales_of(const Parts& parts, const std::string& weight) {
  return weight + (parts.contains(weight + "_scale_inv") ? "_scale_inv" : "_scale");
}

// Describes one expert's share of a part.
Part one_expert_of(const Part& part) {
  Part expert = part;
  expert.info.shape.erase(expert.info.shape.begin());
  return expert;
}

}  // namespace

std::unique_ptr<QuantizedTensor> take_row_major_experts(Parts& parts, const std::string& name,
                                                        const QuantizedContext& context) {
  const std::string scales_name = scales_of(parts, name);
  Part levels = take_part(parts, name, scales_name);
  Part scales = take_part(parts, scales_name, name);
  const std::vector<std::int64_t> shape = levels.info.shape;
  if (shape.size() != 3 || shape.front() < 1 || scales.info.shape.empty() ||
      scales.info.shape.front() != shape.front()) {
    throw Error(text("tensor ", shown(name), " has shape ", shape_text(shape), " and its scales have ",
                     shape_text(scales.info.shape), ", but both must have a matrix for each expert", kDownloadAgain));
  }
  const Extent matrix = matrix_extent(one_expert_of(levels));
  const Scheme scheme = scheme_of(levels, false, matrix, one_expert_of(scales), context.config);
  const std::int64_t block_rows = scheme.block_rows == 0 ? matrix.rows : scheme.block_rows;
  if (scheme.needs_zero_points || scheme.needs_group_index || matrix.rows % block_rows != 0) {
    throw Error(text("tensor ", shown(name), " holds experts with zero points, reordered columns or partial blocks, ",
                     kNoReader));
  }
  return std::make_unique<RowMajorTensor>(
      TensorInfo{name, context.plain_type, shape, Quantization{scheme.type, scheme.group_size}}, std::move(levels),
      std::move(scales), Part{}, block_rows);
}

std::unique_ptr<QuantizedTensor> take_row_major_tensor(Parts& parts, const std::string& module,
                                                       const QuantizedContext& context) {
  const std::string weight = module + ".weight";
  const bool is_packed = parts.contains(weight + "_packed");
  const std::string levels_name = is_packed ? weight + "_packed" : weight;
  const std::string scales_name = scales_of(parts, weight);
  if (parts.contains(weight) && parts.at(weight).info.shape.size() == 3)
    return take_row_major_experts(parts, weight, context);
  if (parts.contains(module + ".qweight")) {
    throw Error(text("tensor ", shown(module + ".qweight"), " is GPTQ's or AWQ's, but the config names another format",
                     kCheckConfig));
  }
  Part levels = take_part(parts, levels_name, scales_name);
  Part scales = take_part(parts, scales_name, levels_name);
  const Extent matrix =
      is_packed ? read_extent(take_part(parts, weight + "_shape", levels_name)) : matrix_extent(levels);
  const Scheme scheme = scheme_of(levels, is_packed, matrix, scales, context.config);
  const std::optional<Part> zero_points = take_zero_points(parts, weight + "_zero_point", scheme, matrix, scales);

  const Quantization quantization{scheme.type, scheme.group_size, zero_points.has_value(),
                                  take_column_order(parts, weight + "_g_idx", levels_name, scheme, matrix.columns)};
  return std::make_unique<RowMajorTensor>(
      TensorInfo{weight, context.plain_type, {matrix.rows, matrix.columns}, quantization}, std::move(levels),
      std::move(scales), zero_points.value_or(Part{}), scheme.block_rows == 0 ? matrix.rows : scheme.block_rows);
}

}  // namespace halfweight
