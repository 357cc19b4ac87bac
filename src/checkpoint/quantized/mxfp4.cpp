// MXFP4 (the OCP's microscaling format), as gpt-oss stores its experts. For E experts of R x C weights:
//
//   NAME_blocks  U8 [E, R, C / 32, 16], two e2m1 values a byte, the first in the low bits
//   NAME_scales  U8 [E, R, C / 32], each the exponent of a power of two, plus 127
#include <algorithm>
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

class Mxfp4Tensor final : public QuantizedTensor {
 public:
  Mxfp4Tensor(TensorInfo info, Part blocks, Part scales)
      : QuantizedTensor(std::move(info), blocks.file), blocks_(std::move(blocks)), scales_(std::move(scales)) {}

  [[nodiscard]] bool is_transposed_when_plain() const override { return true; }

 private:
  void read_levels(std::int64_t first_row, std::int64_t rows, std::span<std::uint8_t> out) const override {
    std::uint8_t* next = out.data();
    for (const std::byte byte : blocks_.elements(first_row * columns() / 2, rows * columns() / 2)) {
      *next++ = std::to_integer<std::uint8_t>(byte & std::byte{0xF});
      *next++ = std::to_integer<std::uint8_t>(byte >> 4U);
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
  return {.layout = QuantizedLayout::kMxfp4, .schemes = {{.type = LevelType::kFp4, .group_size = kBlockColumns}}};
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
                  Quantization{LevelType::kFp4, kBlockColumns}};
  return std::make_unique<Mxfp4Tensor>(std::move(info), std::move(blocks), std::move(scales));
}

}  // namespace halfweight
