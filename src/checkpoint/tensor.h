// Tensors as a checkpoint stores them, and their conversion to the types that the engine computes with.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/half.h"
#include "format/quantized.h"

namespace halfweight {

using format::LevelType;
using format::Quantization;
using format::QuantizedRows;

/// An element type of the safetensors format. Plain weights are bfloat16, float16 or float32.
struct ElementType {
  std::string_view name;
  int bytes = 0;

  bool operator==(const ElementType&) const = default;
};

inline constexpr ElementType kStoredBFloat16{"BF16", 2};
inline constexpr ElementType kStoredFloat16{"F16", 2};
inline constexpr ElementType kStoredFloat32{"F32", 4};
inline constexpr ElementType kStoredFp8{"F8_E4M3", 1};
inline constexpr ElementType kStoredInt8{"I8", 1};
inline constexpr ElementType kStoredByte{"U8", 1};
inline constexpr ElementType kStoredInt32{"I32", 4};
inline constexpr ElementType kStoredInt64{"I64", 8};

std::optional<ElementType> find_element_type(std::string_view name);
/// The element type that stores `dtype`, which must not be `kAuto`.
ElementType element_type(DType dtype);
/// The 16-bit type in which weights that are stored as `type` run, unless another is asked for.
DType native_dtype(ElementType type);
/// "bfloat16", "float16" or "float32"; for any other type, its name in the format.
std::string_view long_name(ElementType type);

struct TensorInfo {
  std::string name;
  ElementType type;
  std::vector<std::int64_t> shape;
  /// Set for a matrix that is stored quantized. Its `type` is then that of the checkpoint's unquantized tensors.
  std::optional<Quantization> quantization;

  [[nodiscard]] std::int64_t elements() const;
  [[nodiscard]] std::int64_t bytes() const { return elements() * type.bytes; }
  /// Whether it has a type that plain weights can have.
  [[nodiscard]] bool is_float() const;
  void require_float() const;
};

/// Formats a shape as a JSON list, such as "[4096, 128]".
std::string shape_text(std::span<const std::int64_t> shape);

/// Converts `out.size()` of the tensor's elements from `stored`, which need not be aligned. Rounds to nearest, ties to
/// even. Refuses, by the tensor's name, a value that is not finite or that overflows `dtype`.
void convert(const TensorInfo& tensor, std::span<const std::byte> stored, DType dtype, std::span<Half> out);
void convert(const TensorInfo& tensor, std::span<const std::byte> stored, std::span<float> out);
/// Refuses by tensor name a value that is not finite.
void require_finite(const TensorInfo& tensor, std::span<const Half> values, DType dtype);
[[noreturn]] void refuse_non_finite(const TensorInfo& tensor);

}  // namespace halfweight
