#include "checkpoint/encodings/bitmask.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "base/portable.h"
#include "base/text.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

constexpr std::int64_t kWordBits = 64;

std::int64_t mask_bytes(std::int64_t columns) { return ceil_div<std::int64_t>(columns, 8); }

// Spreads `values` over a row of zeros. Returns whether the mask has one bit for each value, all within the row.
template <std::size_t kBytes>
bool scatter(std::span<const std::byte> mask, std::span<const std::byte> values, std::span<std::byte> row) {
  const auto columns = static_cast<std::int64_t>(row.size() / kBytes);
  std::memset(row.data(), 0, row.size());
  for (std::int64_t column = 0; column < columns; column += kWordBits) {
    std::uint64_t word = 0;
    if (columns - column >= kWordBits) {
      std::memcpy(&word, &mask[column / 8], sizeof(word));
    } else {
      std::memcpy(&word, &mask[column / 8], mask_bytes(columns - column));
      if (word >> (columns - column) != 0) return false;
    }
    const std::size_t taken = std::popcount(word) * kBytes;
    if (taken > values.size()) return false;
    std::byte* out = &row[column * kBytes];
    for (const std::byte* value = values.data(); word != 0; word &= word - 1, value += kBytes) {
      std::memcpy(out + (std::countr_zero(word) * kBytes), value, kBytes);
    }
    values = values.subspan(taken);
  }
  return values.empty();
}

class BitmaskTensor final : public EncodedTensor {
 public:
  /// `starts` holds the index of each row's first value, and then the total number of values.
  BitmaskTensor(TensorInfo info, Part values, Part mask, std::vector<std::int64_t> starts)
      : EncodedTensor(std::move(info), values.file),
        values_(std::move(values)),
        mask_(std::move(mask)),
        starts_(std::move(starts)) {}

  void expand(std::int64_t first_row, std::span<std::byte> out) const override {
    const std::int64_t width = info().type.bytes;
    const std::int64_t row_bytes = columns() * width;
    const std::int64_t rows = std::ssize(out) / row_bytes;
    const std::int64_t stride = mask_bytes(columns());
    const std::span<const std::int64_t> starts = std::span(starts_).subspan(first_row, rows + 1);
    const std::vector<std::byte> mask = mask_.elements(first_row * stride, rows * stride);
    const std::vector<std::byte> values = values_.elements(starts.front(), starts.back() - starts.front());
    const auto scatter_row = std::array{scatter<1>, scatter<2>, scatter<4>}[width / 2];
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::int64_t count = starts[row + 1] - starts[row];
      if (!scatter_row(std::span(mask).subspan(row * stride, stride),
                       std::span(values).subspan((starts[row] - starts.front()) * width, count * width),
                       out.subspan(row * row_bytes, row_bytes))) {
        throw Error(text("row ", first_row + row, " of tensor ", shown(mask_.info.name), " does not mark exactly the ",
                         count, " values that are stored for its ", columns(), " columns", kDownloadAgain));
      }
    }
  }

 private:
  Part values_;
  Part mask_;
  std::vector<std::int64_t> starts_;
};

std::vector<std::int64_t> read_shape(const Part& part) {
  if (part.info.type != kStoredInt64 || part.info.elements() < 1 || part.info.elements() > 3) {
    part.require(kStoredInt64, {2});
  }
  std::vector<std::int64_t> shape = part.integers();
  if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 1 || size > INT32_MAX; }) ||
      (shape.size() == 3 && shape[0] * shape[1] > INT32_MAX)) {
    throw Error(text("tensor ", shown(part.info.name), " holds ", shape_text(shape), ", which is no weight's shape",
                     kDownloadAgain));
  }
  return shape;
}

std::vector<std::int64_t> read_starts(const Part& offsets, std::int64_t rows, std::int64_t values) {
  if (offsets.info.type != kStoredInt64 || offsets.info.elements() != rows) offsets.require(kStoredInt64, {rows});
  std::vector<std::int64_t> starts = offsets.integers();
  starts.push_back(values);
  if (starts.front() != 0 || !std::ranges::is_sorted(starts)) {
    throw Error(text("the offsets in tensor ", shown(offsets.info.name), " do not rise from 0 to at most the ", values,
                     " values that are stored", kDownloadAgain));
  }
  return starts;
}

}  // namespace

std::unique_ptr<EncodedTensor> take_bitmask_tensor(Parts& parts, const std::string& stem) {
  const auto take = [&](const char* suffix) { return take_part(parts, stem + suffix, stem + ".compressed"); };
  Part values = take(".compressed");
  Part mask = take(".bitmask");
  if (values.info.type != kStoredInt8 && values.info.type != kStoredFp8) values.info.require_float();
  const std::vector<std::int64_t> shape = read_shape(take(".shape"));
  const bool names_parameter = stem.ends_with(".weight") || stem.ends_with(".bias") || shape.size() == 3;
  TensorInfo info{names_parameter ? stem : stem + ".weight", values.info.type, shape};
  const std::int64_t columns = info.shape.back();
  const std::int64_t rows = info.elements() / columns;

  // Checking the mask's shape also bounds the rows and columns by the size of the file.
  std::vector<std::int64_t> mask_shape = info.shape;
  mask_shape.back() = mask_bytes(columns);
  mask.require(kStoredByte, mask_shape);

  std::vector<std::int64_t> starts;
  if (values.info.shape.size() == 2) {
    values.require(info.type, {rows, columns / 2});
    for (std::int64_t row = 0; row <= rows; ++row) starts.push_back(row * (columns / 2));
  } else {
    starts = read_starts(take(".row_offsets"), rows, values.info.elements());
  }
  return std::make_unique<BitmaskTensor>(std::move(info), std::move(values), std::move(mask), std::move(starts));
}

std::string sparsity_format(const JsonObject& sparsity) {
  const std::string format = sparsity.find<std::string>("format").value_or("dense");
  return format == "dense-sparsity" ? "dense" : format;  // Its name in compressed-tensors 0.3.
}

void check_sparsity_format(const JsonObject& sparsity) {
  const std::string format = sparsity_format(sparsity);
  if (format == "dense" || format == kBitmaskFormat || format == kBitmask24Format) return;
  sparsity.refuse("format",
                  "a compressed-tensors format that halfweight cannot read; save the model with save_compressed=False");
}

std::vector<TensorInfo> bitmask_parts(const TensorInfo& matrix, std::int64_t kept) {
  // Fused experts need not be a module's weight, so their parts keep the tensor's whole name.
  const std::string stem = matrix.shape.size() == 3 ? matrix.name : module_of(matrix.name);
  const std::int64_t rows = matrix.elements() / matrix.shape.back();
  std::vector<std::int64_t> mask_shape = matrix.shape;
  mask_shape.back() = mask_bytes(mask_shape.back());
  return {{stem + ".shape", kStoredInt64, {std::ssize(matrix.shape)}},
          {stem + ".compressed", matrix.type, {kept}},
          {stem + ".bitmask", kStoredByte, mask_shape},
          {stem + ".row_offsets", kStoredInt64, {rows}}};
}

}  // namespace halfweight
