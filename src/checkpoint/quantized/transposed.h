// GPTQ and AWQ store a matrix transposed, with the weight's rows along the last axis of each tensor. With R x C weights
// of B bits in X groups, both have these tensors, and differ in how they pack their words:
//
//   .qweight  I32, the levels
//   .qzeros   I32 [X, ceil(R B / 32)], the zero points
//   .scales   [X, R]
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "checkpoint/quantized/quantized_tensor.h"

namespace halfweight {

struct TransposedParts {
  /// Takes the module's three tensors out of `parts`.
  TransposedParts(Parts& parts, const std::string& module);

  /// The weight's rows, and the number of groups in each.
  [[nodiscard]] Extent grid() const;

  Part levels;
  Part zero_points;
  Part scales;
};

/// Transposes the levels one tile at a time. A tile fits the L1 cache, and its edges cover whole cache lines of both
/// the source and the result.
class TransposedTensor : public QuantizedTensor {
 public:
  TransposedTensor(TensorInfo info, TransposedParts parts, std::shared_ptr<PartCache> cache);

 protected:
  static constexpr std::int64_t kTileRows = 128;
  /// One word for each row of a tile, which packs consecutive columns of that row, lowest bits first.
  using WordColumn = std::array<std::uint32_t, kTileRows>;

  /// Fills `out` with word `word` of `rows` rows from `first_row`, which is a multiple of 8. It may fill more rows.
  virtual void gather(const std::byte* levels, std::int64_t word, std::int64_t first_row, std::int64_t rows,
                      WordColumn& out) const = 0;
  /// Turns a word of `qzeros` into the true zero points of consecutive rows, lowest bits first.
  [[nodiscard]] virtual std::uint32_t decode_zero_points(std::uint32_t stored) const = 0;

 private:
  void read_levels(std::int64_t first_row, std::int64_t rows, std::span<std::uint8_t> out) const final;
  void read_scales(std::int64_t first_row, std::int64_t rows, std::span<float> out) const final;
  void read_zero_points(std::int64_t first_row, std::int64_t rows, std::span<std::uint8_t> out) const final;

  TransposedParts parts_;
  std::shared_ptr<PartCache> cache_;
};

}  // namespace halfweight
