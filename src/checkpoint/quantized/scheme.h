// What a checkpoint's config says about its quantized matrices, in terms that all formats share.
//
// A config may give several schemes, and assign them to modules by Python regular expressions. Those are never
// evaluated. A module's own tensors show whether it is quantized, and their shapes show which scheme it has.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.h"
#include "checkpoint/tensor.h"

namespace halfweight {

/// For `JsonObject::refuse`, where a config names a form of quantization that has no reader.
inline constexpr std::string_view kNoReader =
    "which halfweight cannot read; use the model's unquantized release, or one with 4-bit, 8-bit or FP8 weights in "
    "the compressed-tensors, GPTQ, AWQ, fp8 or mxfp4 format";

/// One way in which a config says that matrices are quantized. A block of weights shares a scale and a zero point.
struct Scheme {
  LevelType type = LevelType::kInt4;
  /// The block's height and width. 0 means all of the matrix's rows or columns.
  int block_rows = 1;
  int group_size = 0;
  /// Whether a matrix is incomplete without zero points, and without the index that assigns its columns to groups.
  bool needs_zero_points = false;
  bool needs_group_index = false;
};

/// How a matrix's levels, scales and zero points are laid out in its tensors. Each layout has one reader.
enum class QuantizedLayout : std::uint8_t { kRowMajor, kGptq, kGptqV2, kAwq, kMxfp4 };

struct QuantizationConfig {
  QuantizedLayout layout = QuantizedLayout::kRowMajor;
  /// Empty if no weights are quantized, as when only the KV cache is.
  std::vector<Scheme> schemes;
  /// Whether the model was made to multiply its FP8 matrices by FP8 inputs.
  bool has_fp8_activations = false;
};

/// How many levels an int32 packs.
constexpr int levels_per_word(LevelType type) { return 32 / bits_of(type); }

/// The integer type whose number of bits is the member `key`. Refuses any number but 4 and 8.
LevelType read_integer_type(const JsonObject& config, const std::string& key, std::optional<int> fallback = {});
/// The group size in the member `key`, with a config's -1 for whole rows turned into 0.
int read_group_size(const JsonObject& config, const std::string& key, int fallback);
/// A scheme of `type` whose blocks have the [rows, columns] in the member `key`.
Scheme read_block_scheme(const JsonObject& config, const std::string& key, LevelType type);
/// A member's text in lower case, since writers differ in how they spell the same name.
std::string read_name(const JsonObject& config, const std::string& key, const std::string& fallback);

struct Extent {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

/// Finds the scheme, among those with one of `types`, that gives `matrix` a grid of scales of the size `grid`.
/// Refuses the tensor `scales` by name if there is none, or if several fit that would group the weights differently.
Scheme match_scheme(const QuantizationConfig& config, std::initializer_list<LevelType> types, Extent matrix,
                    Extent grid, const TensorInfo& scales);

}  // namespace halfweight
