// AWQ checkpoints in AutoAWQ's `gemm` layout, which has only 4-bit levels. transposed.h lists the tensors. `qweight` is
// [C, R / 8]. A word of it or of `qzeros` packs eight rows, which from the lowest bits up are 0, 2, 4, 6, 1, 3, 5, 7.
#include <algorithm>
#include <array>
#include <cstring>

#include "base/portable.h"
#include "checkpoint/quantized/forms.h"
#include "checkpoint/quantized/transposed.h"

namespace halfweight {
namespace {

constexpr int kNibbles = 8;
constexpr std::array<int, kNibbles> kRowOfNibble = {0, 2, 4, 6, 1, 3, 5, 7};
constexpr int kDefaultGroupSize = 128;

class AwqTensor final : public TransposedTensor {
 public:
  using TransposedTensor::TransposedTensor;

 private:
  static constexpr std::int64_t kSquares = kTileRows / kNibbles;
  // Element [i][j] is line i of square j, where a square is 8 x 8 nibbles and a line is a word.
  using Squares = std::array<std::array<std::uint32_t, kSquares>, kNibbles>;

  // One of the three steps that transpose every square: it swaps the blocks of `kSide` nibbles across the diagonal.
  template <unsigned kSide, std::uint32_t kLowBlocks>
  static void swap_blocks(Squares& squares) {
    for (unsigned line = 0; line < kNibbles; ++line) {
      if ((line & kSide) != 0) continue;
      for (std::int64_t j = 0; j < kSquares; ++j) {
        const std::uint32_t change = ((squares[line][j] >> (4 * kSide)) ^ squares[line + kSide][j]) & kLowBlocks;
        squares[line][j] ^= change << (4 * kSide);
        squares[line + kSide][j] ^= change;
      }
    }
  }

  void gather(const std::byte* levels, std::int64_t word, std::int64_t first_row, std::int64_t rows,
              WordColumn& out) const override {
    const std::int64_t stride = info().shape.front() / kNibbles;
    const std::int64_t bytes = ceil_div<std::int64_t>(rows, kNibbles) * kStoredInt32.bytes;
    const std::int64_t lines = std::min<std::int64_t>(kNibbles, columns() - (word * kNibbles));
    Squares squares{};
    for (std::int64_t line = 0; line < lines; ++line) {
      const std::int64_t first = (((word * kNibbles) + line) * stride) + (first_row / kNibbles);
      std::memcpy(squares[line].data(), levels + (first * kStoredInt32.bytes), bytes);
    }
    swap_blocks<4, 0x0000FFFF>(squares);
    swap_blocks<2, 0x00FF00FF>(squares);
    swap_blocks<1, 0x0F0F0F0F>(squares);
    for (std::int64_t j = 0; j < kSquares; ++j) {
      for (int nibble = 0; nibble < kNibbles; ++nibble) out[(j * kNibbles) + kRowOfNibble[nibble]] = squares[nibble][j];
    }
  }

  [[nodiscard]] std::uint32_t decode_zero_points(std::uint32_t stored) const override {
    std::uint32_t ordered = 0;
    for (const unsigned row : kRowOfNibble) {
      ordered |= (stored & 0xFU) << (4 * row);
      stored >>= 4U;
    }
    return ordered;
  }
};

}  // namespace

QuantizationConfig read_awq_config(const JsonObject& section) {
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    if (read_name(section, key, "gemm") != "gemm") section.refuse(key, kNoReader);
  }
  if (read_name(section, "backend", "") == "llm-awq") section.refuse("backend", kNoReader);
  // quant_config.json has its own names for these two.
  const char* bits_key = section.is_set("w_bit") ? "w_bit" : "bits";
  const char* group_key = section.is_set("q_group_size") ? "q_group_size" : "group_size";
  if (read_integer_type(section, bits_key, 4) != LevelType::kInt4) section.refuse(bits_key, kNoReader);
  return {QuantizedLayout::kAwq, {{.group_size = read_group_size(section, group_key, kDefaultGroupSize)}}};
}

std::unique_ptr<QuantizedTensor> take_awq_tensor(Parts& parts, const std::string& module,
                                                 const QuantizedContext& context) {
  TransposedParts stored(parts, module);
  const Extent packed = matrix_extent(stored.levels);
  const Extent matrix{packed.columns * kNibbles, packed.rows};
  const Scheme scheme = match_scheme(context.config, {LevelType::kInt4}, matrix, stored.grid(), stored.scales.info);
  stored.levels.require(kStoredInt32, stored.levels.info.shape);
  stored.zero_points.require(kStoredInt32, {stored.grid().columns, packed.columns});

  const Quantization quantization{LevelType::kInt4, scheme.group_size, !is_filled_with(stored.zero_points, 0x88), {}};
  return std::make_unique<AwqTensor>(
      TensorInfo{module + ".weight", context.plain_type, {matrix.rows, matrix.columns}, quantization},
      std::move(stored), context.cache);
}

}  // namespace halfweight
