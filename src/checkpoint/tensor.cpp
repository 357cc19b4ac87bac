#include "checkpoint/tensor.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <numeric>

#include "base/text.h"
#include "checkpoint/json.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr auto kElementTypes = std::to_array<ElementType>({
    kStoredBFloat16,
    kStoredFloat16,
    kStoredFloat32,
    {"F64", 8},
    kStoredFp8,
    {"F8_E5M2", 1},
    {"F8_E8M0", 1},
    {"BOOL", 1},
    kStoredInt8,
    kStoredByte,
    {"I16", 2},
    {"U16", 2},
    kStoredInt32,
    {"U32", 4},
    kStoredInt64,
    {"U64", 8},
});

// Values are converted and checked in pieces that stay in the first-level cache. No loop over values has a branch or
// a call, so all of them vectorize on any processor. That rules out `_Float16`, whose conversions are library calls.
constexpr std::size_t kPiece = 2048;

constexpr std::uint32_t kSign32 = 0x80000000U;
constexpr std::int32_t kInfinity32 = 0x7F800000;
constexpr std::int32_t kInfinityFloat16 = 0x7C00;
constexpr std::int32_t kInfinityBFloat16 = 0x7F80;
// float32 has 13 more bits of fraction than float16, and an exponent bias that is larger by 112.
constexpr int kExtraFraction = 13;
constexpr std::int32_t kExtraBias = 112 << 23;

std::int32_t select(bool condition, std::int32_t yes, std::int32_t no) {
  return no ^ ((yes ^ no) & -static_cast<std::int32_t>(condition));
}

float widen_float16(Half value) {
  const std::int32_t magnitude = value & 0x7FFF;
  const std::int32_t normal = (magnitude << kExtraFraction) + kExtraBias;
  const auto subnormal = std::bit_cast<std::int32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const std::int32_t bits =
      select(magnitude < 0x400, subnormal, select(magnitude < kInfinityFloat16, normal, kInfinity32));
  return std::bit_cast<float>(static_cast<std::uint32_t>(bits) | ((std::uint32_t{value} << 16U) & kSign32));
}

// `value` must be finite. One that is too large for float16 becomes an infinity.
Half narrow_to_float16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const auto magnitude = static_cast<std::int32_t>(bits & ~kSign32);
  const std::int32_t normal = (magnitude - kExtraBias + 0xFFF + ((magnitude >> kExtraFraction) & 1)) >> kExtraFraction;
  // Floats from 0.5 to 1 are 2^-24 apart, like float16's subnormals, so the addition does the rounding.
  const std::int32_t subnormal =
      std::bit_cast<std::int32_t>(std::bit_cast<float>(magnitude) + 0.5F) - std::bit_cast<std::int32_t>(0.5F);
  const std::int32_t rounded =
      select(magnitude < std::bit_cast<std::int32_t>(0x1p-14F), subnormal, std::min(normal, kInfinityFloat16));
  return static_cast<Half>(static_cast<std::uint32_t>(rounded) | ((bits & kSign32) >> 16U));
}

bool all_finite(std::span<const Half> values, DType dtype) {
  std::int16_t largest = 0;
  for (const Half value : values) largest = std::max(largest, static_cast<std::int16_t>(value & 0x7FFF));
  return largest < (dtype == DType::kBFloat16 ? kInfinityBFloat16 : kInfinityFloat16);
}

bool all_finite(std::span<const float> values) {
  std::int32_t found = 0;
  for (const float value : values) {
    found |= static_cast<std::int32_t>((std::bit_cast<std::int32_t>(value) & kInfinity32) == kInfinity32);
  }
  return found == 0;
}

template <typename Widen>
void widen(const std::byte* stored, std::span<float> out, Widen widen_one) {
  for (std::size_t i = 0; i < out.size(); ++i) {
    Half value = 0;
    std::memcpy(&value, stored + (i * sizeof(Half)), sizeof(Half));
    out[i] = widen_one(value);
  }
}

void convert_piece(const TensorInfo& tensor, std::span<const std::byte> stored, DType dtype, std::span<Half> out) {
  if (tensor.type == element_type(dtype)) {
    std::memcpy(out.data(), stored.data(), out.size_bytes());
    require_finite(tensor, out, dtype);
    return;
  }
  std::array<float, kPiece> buffer;
  const std::span<float> wide = std::span(buffer).first(out.size());
  convert(tensor, stored, wide);
  if (dtype == DType::kBFloat16) {
    std::ranges::transform(wide, out.begin(), [](float value) { return to_half(value, DType::kBFloat16); });
  } else {
    std::ranges::transform(wide, out.begin(), [](float value) { return narrow_to_float16(value); });
  }
  if (all_finite(out, dtype)) return;
  const float largest = std::ranges::max(wide, {}, [](float value) { return std::max(value, -value); });
  throw Error(text("tensor ", shown(tensor.name), " holds ", largest, ", which overflows ",
                   long_name(element_type(dtype)),
                   dtype == DType::kFloat16 ? "; use --dtype bfloat16" : "; use a checkpoint with smaller weights"));
}

}  // namespace

std::optional<ElementType> find_element_type(std::string_view name) {
  const auto* found = std::ranges::find(kElementTypes, name, &ElementType::name);
  return found == kElementTypes.end() ? std::nullopt : std::optional(*found);
}

ElementType element_type(DType dtype) { return dtype == DType::kFloat16 ? kStoredFloat16 : kStoredBFloat16; }

DType native_dtype(ElementType type) { return type == kStoredFloat16 ? DType::kFloat16 : DType::kBFloat16; }

std::string_view long_name(ElementType type) {
  if (type == kStoredBFloat16) return "bfloat16";
  if (type == kStoredFloat16) return "float16";
  return type == kStoredFloat32 ? "float32" : type.name;
}

std::int64_t TensorInfo::elements() const {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

bool TensorInfo::is_float() const {
  return type == kStoredBFloat16 || type == kStoredFloat16 || type == kStoredFloat32;
}

void TensorInfo::require_float() const {
  if (is_float()) return;
  throw Error(text("tensor ", shown(name), " is of type ", type.name,
                   ", where bfloat16, float16 or float32 belongs; use another release of the model"));
}

std::string shape_text(std::span<const std::int64_t> shape) {
  std::string list;
  for (const std::int64_t size : shape) list += text(list.empty() ? "" : ", ", size);
  return "[" + list + "]";
}

void convert(const TensorInfo& tensor, std::span<const std::byte> stored, DType dtype, std::span<Half> out) {
  for (std::size_t done = 0; done < out.size(); done += kPiece) {
    convert_piece(tensor, stored.subspan(done * tensor.type.bytes), dtype,
                  out.subspan(done, std::min(kPiece, out.size() - done)));
  }
}

void convert(const TensorInfo& tensor, std::span<const std::byte> stored, std::span<float> out) {
  tensor.require_float();
  if (tensor.type == kStoredBFloat16) {
    widen(stored.data(), out, [](Half value) { return to_float(value, DType::kBFloat16); });
  } else if (tensor.type == kStoredFloat16) {
    widen(stored.data(), out, [](Half value) { return widen_float16(value); });
  } else {
    std::ranges::copy(stored.first(out.size_bytes()), std::as_writable_bytes(out).begin());
  }
  if (!all_finite(out)) refuse_non_finite(tensor);
}

void refuse_non_finite(const TensorInfo& tensor) {
  throw Error(text("tensor ", shown(tensor.name), " holds a NaN or an infinity; use a checkpoint with finite weights"));
}

void require_finite(const TensorInfo& tensor, std::span<const Half> values, DType dtype) {
  if (!all_finite(values, dtype)) refuse_non_finite(tensor);
}

}  // namespace halfweight
