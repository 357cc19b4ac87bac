// What the readers of quantized matrices share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/encodings/encodings.h"
#include "checkpoint/quantized/scheme.h"

namespace halfweight {

/// A matrix that is stored as levels, scales and zero points. Reads are thread-safe and single-threaded.
class QuantizedTensor : public EncodedTensor {
 public:
  [[nodiscard]] const Quantization& quantization() const { return *info().quantization; }

  /// Returns rows as the checkpoint has them, with the columns of each group made consecutive.
  [[nodiscard]] QuantizedRows read(std::int64_t first_row, std::int64_t rows) const;
  /// Fills `out` with whole rows of weights, rounded once to `type`, which is bfloat16, float16 or float32.
  void dequantize(std::int64_t first_row, ElementType type, std::span<std::byte> out) const;
  void expand(std::int64_t first_row, std::span<std::byte> out) const final { dequantize(first_row, info().type, out); }

 protected:
  using EncodedTensor::EncodedTensor;

  [[nodiscard]] std::int64_t groups() const { return quantization().groups(static_cast<int>(columns())); }
  /// These fill vectors that already have their sizes. Levels are in the model's order of columns.
  virtual void read_levels(std::int64_t first_row, std::int64_t rows, std::span<std::uint8_t> out) const = 0;
  virtual void read_scales(std::int64_t first_row, std::int64_t rows, std::span<float> out) const = 0;
  virtual void read_zero_points(std::int64_t first_row, std::int64_t rows, std::span<std::uint8_t> out) const = 0;
};

class PartCache;

/// What a reader needs to know about the checkpoint, beyond one module's parts.
struct QuantizedContext {
  QuantizationConfig config;
  /// The type of the checkpoint's unquantized tensors, which a quantized one takes when it is read as plain.
  ElementType plain_type;
  std::shared_ptr<PartCache> cache;
};

/// Spreads packed 4-bit or 8-bit levels, lowest bits first, to one byte each.
void unpack_levels(const std::byte* packed, LevelType type, std::span<std::uint8_t> out);

/// Takes the part `name`, which gives each column's group, and returns the order that makes each group's columns
/// consecutive. The order is empty if they already are. The part may be absent unless `scheme` needs it.
std::vector<std::int32_t> take_column_order(Parts& parts, const std::string& name, const std::string& companion,
                                            const Scheme& scheme, std::int64_t columns);

/// The rows and columns of a part. Refuses one that is not a matrix with at least one element.
Extent matrix_extent(const Part& part);

/// Whether every byte of the part is `value`.
bool is_filled_with(const Part& part, std::uint8_t value);

}  // namespace halfweight
