// A codec is a way to hold a matrix: a mask, which says where its values lie, and a code for those values.
//
// `kCodecs` lists the pairs that exist. Their names, the choice among them, the dispatch to kernels, the build and the
// tests all follow from that list. Code that depends on a mask or a value code switches over it without a default, or
// ends in a `static_assert`, so that the compiler points to every place that a new one needs.
//
// A codec does not fix the order of the bytes. format/tile.h has the GPU's, and backend/cpu/layout.h the CPU's.
#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include "base/portable.h"
#include "halfweight/options.h"

namespace halfweight::format {

enum class Mask : std::uint8_t {
  /// Every position has a value.
  kDense,
  /// A bit for each position marks the non-zeros, and only those have values.
  kBitmap,
  /// The operands of sparse tensor cores; see format/three_layer.h.
  kTwoFour,
  kThreeLayer,
};

enum class ValueCode : std::uint8_t {
  /// The model's 16-bit type.
  kBits16,
  /// A bfloat16 without the four exponent bits that nearly all weights share. The few others are stored apart.
  kBits12,
  /// Levels with a scale for each row; see format/int8.h.
  kInt8,
  /// Levels with a scale, and perhaps a zero point, for each group of columns; see format/quantized.h.
  kInt4,
  kFp8,
  kGroupedInt8,
  kFp4,
};

struct ValueTraits {
  int bits = 16;
  /// The setting of `EngineOptions::values` under which a matrix may take the code.
  Values option = Values::kExact;
  /// Whether what the GPU decodes is still to be multiplied by its row's scale.
  bool has_row_scales = false;
  bool needs_bfloat16 = false;
  bool is_grouped = false;
};

HALFWEIGHT_SHARED constexpr ValueTraits traits_of(ValueCode code) {
  switch (code) {
    case ValueCode::kBits12:
      return {.bits = 12, .has_row_scales = true, .needs_bfloat16 = true};
    case ValueCode::kInt8:
      return {.bits = 8, .option = Values::kInt8, .has_row_scales = true};
    case ValueCode::kInt4:
    case ValueCode::kFp4:
      return {.bits = 4, .option = Values::kInt4, .has_row_scales = true, .is_grouped = true};
    case ValueCode::kFp8:
      return {.bits = 8, .option = Values::kFp8, .has_row_scales = true, .is_grouped = true};
    case ValueCode::kGroupedInt8:
      return {.bits = 8, .option = Values::kInt8, .has_row_scales = true, .is_grouped = true};
    case ValueCode::kBits16:
      break;
  }
  return {};
}

struct Codec {
  Mask mask = Mask::kDense;
  ValueCode values = ValueCode::kBits16;

  auto operator<=>(const Codec&) const = default;
};

struct NamedCodec {
  std::string_view name;
  Codec codec;
};

/// backend/gpu/CMakeLists.txt reads the names from these lines, and compiles the kernels of each codec apart.
inline constexpr auto kCodecs = std::to_array<NamedCodec>({
    {"bitmap12", {Mask::kBitmap, ValueCode::kBits12}},
    {"bitmap16", {Mask::kBitmap, ValueCode::kBits16}},
    {"bitmap8", {Mask::kBitmap, ValueCode::kInt8}},
    {"dense12", {Mask::kDense, ValueCode::kBits12}},
    {"dense16", {Mask::kDense, ValueCode::kBits16}},
    {"dense8", {Mask::kDense, ValueCode::kInt8}},
    {"fp4", {Mask::kDense, ValueCode::kFp4}},
    {"fp8", {Mask::kDense, ValueCode::kFp8}},
    {"grouped-int8", {Mask::kDense, ValueCode::kGroupedInt8}},
    {"int4", {Mask::kDense, ValueCode::kInt4}},
    {"three-layer", {Mask::kThreeLayer, ValueCode::kBits16}},
    {"two-four", {Mask::kTwoFour, ValueCode::kBits16}},
    {"two-four-int4", {Mask::kTwoFour, ValueCode::kInt4}},
});

constexpr std::size_t index_of(Codec codec) {
  return std::ranges::find(kCodecs, codec, &NamedCodec::codec) - kCodecs.begin();
}
constexpr std::string_view name_of(Codec codec) { return kCodecs.at(index_of(codec)).name; }
constexpr std::optional<Codec> find_codec(std::string_view name) {
  const auto* found = std::ranges::find(kCodecs, name, &NamedCodec::name);
  return found == kCodecs.end() ? std::nullopt : std::optional(found->codec);
}

/// Calls `body.template operator()<Codec>()` for each codec.
template <typename Body>
constexpr void for_each_codec(const Body& body) {
  [&]<std::size_t... I>(std::index_sequence<I...>) {
    (body.template operator()<kCodecs[I].codec>(), ...);
  }(std::make_index_sequence<kCodecs.size()>());
}

HALFWEIGHT_SHARED constexpr bool is_bitmap(Codec codec) { return codec.mask == Mask::kBitmap; }
HALFWEIGHT_SHARED constexpr bool is_12_bit(Codec codec) { return codec.values == ValueCode::kBits12; }
HALFWEIGHT_SHARED constexpr bool is_quantized(Codec codec) { return traits_of(codec.values).option != Values::kExact; }
HALFWEIGHT_SHARED constexpr bool is_grouped(Codec codec) { return traits_of(codec.values).is_grouped; }
/// Whether the tiles are those of format/three_layer.h, whose slots hold 16-bit values.
HALFWEIGHT_SHARED constexpr bool has_slots(Codec codec) {
  return (codec.mask == Mask::kTwoFour || codec.mask == Mask::kThreeLayer) && !is_grouped(codec);
}
HALFWEIGHT_SHARED constexpr bool has_row_scales(Codec codec) { return traits_of(codec.values).has_row_scales; }
HALFWEIGHT_SHARED constexpr bool supports(Codec codec, DType dtype) {
  return dtype == DType::kBFloat16 || !traits_of(codec.values).needs_bfloat16;
}

}  // namespace halfweight::format
