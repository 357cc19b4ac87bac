// MXFP4 (the OCP's microscaling format), as gpt-oss stores its experts. For E experts of R x C weights:
//
//   NAME_blocks  U8 [E, R, C / 32, 16], two e2m1 values a byte, the first in the low bits
//   NAME_scales  U8 [E, R, C / 32], each the exponent of a power of two, plus 127
//
// Every e2m1 value is also an e4m3 value, so the result is an FP8 matrix with exactly the checkpoint's weights.
#include <algorithm>
#include <array>
#include <climits>
#include <cmath>

#include "base/text.h"
#include "checkpoint/quantized/forms.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

constexpr int kBlockColumns = 32;
constexpr int kExponentBias = 127;
constexpr int kNanExponent = 255;

// The two e4m3 levels of each byte.
constexpr auto kLevelPairs = [] {
  constexpr std::array kMagnitudes = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  const auto level = [&](unsigned code) {
    return static_cast<std::uint8_t>(format::e4m3().encode(kMagnitudes[code & 7U]) | (code & 8U) << 4U);
  };
  std::array<std::array<std::uint8_t, 2>, 256> pairs{};
  for (unsigned byte = 0; byte < pairs.size(); ++byte) pairs[byte] = {level(byte), level(byte >> 4U)};
  return pairs;
}();

class Mxfp4Tensor final : public QuantizedTensor {
 public:
  Mxfp4Tensor(TensorInfo info, Part blocks, Part scales)
      : QuantizedTensor(std::move(info), blocks.file), blocks_(std::move(blocks)), scales_(std::move(scales)) {}

  [[nodiscard]] bool is_transposed_when_plain() const override { return true; }

 private:
  void read_levels(std::int64_t first_row, std::int64_t rows, std::span<std::uint8_t> out) const override {
    std::uint8_t* next = out.data();
    for (const std::byte byte : blocks_.elements(first_row * columns() / 2, rows * columns() / 2)) {
      next = std::ranges::copy(kLevelPairs[std::to_integer<unsigned>(byte)], next).out;
    }
  }

  void read_scales(std::int64_t first_row, std::int64_t rows, std::span<float> out) const override {
    std::ranges::transform(scales_.elements(first_row * groups(), rows * groups()), out.begin(), [&](std::byte byte) {
      const int exponent = std::to_integer<int>(byte);
      if (exponent == kNanExponent) refuse_non_finite(scales_.info);
      return std::ldexp(1.0F, exponent - kExponentBias);
    });
  }

  void read_zero_points(std::int64_t /*first_row*/, std::int64_t /*rows*/,
                        std::span<std::uint8_t> /*out*/) const override {}

  Part blocks_;
  Part scales_;
};

}  // namespace

QuantizationConfig read_mxfp4_config(const JsonObject& /*section*/) {
  return {.layout = QuantizedLayout::kMxfp4, .schemes = {{.type = LevelType::kFp8, .group_size = kBlockColumns}}};
}

std::unique_ptr<QuantizedTensor> take_mxfp4_tensor(Parts& parts, const std::string& name,
                                                   const QuantizedContext& context) {
  Part blocks = take_part(parts, name + "_blocks", name + "_scales");
  Part scales = take_part(parts, name + "_scales", name + "_blocks");
  const std::vector<std::int64_t> grid = scales.info.shape;
  if (grid.size() != 3 || std::ranges::min(grid) < 1 || grid[2] > INT_MAX / kBlockColumns) {
    throw Error(text("tensor ", shown(scales.info.name), " has shape ", shape_text(grid),
                     ", where one of experts, rows and blocks belongs", kDownloadAgain));
  }
  scales.require(kStoredByte, grid);
  blocks.require(kStoredByte, {grid[0], grid[1], grid[2], kBlockColumns / 2});
  TensorInfo info{name,
                  context.plain_type,
                  {grid[0], grid[1], grid[2] * kBlockColumns},
                  Quantization{LevelType::kFp8, kBlockColumns}};
  return std::make_unique<Mxfp4Tensor>(std::move(info), std::move(blocks), std::move(scales));
}

}  // namespace halfweight
