#include "backend/cpu/layout.h"

#include <algorithm>

#include "backend/cpu/groups.h"
#include "backend/cpu/planes.h"
#include "base/portable.h"
#include "format/packing.h"

namespace halfweight::cpu {

MatrixView MatrixView::slice(std::int64_t first, std::int64_t count) const {
  MatrixView part = *this;
  part.rows = count;
  part.offsets += has_slots(codec) ? tile_count(first, columns) : first / kPanelRows;
  if (masks != nullptr) part.masks += first / kPanelRows * columns;
  if (scales != nullptr) part.scales += first;
  part.groups.zero_points_at += first * groups.count / std::int64_t{sizeof(Half)};
  part.groups.scales_at += first * groups.count * halves_per_scale(groups.scale_type);
  return part;
}

Codec choose_codec(std::int64_t rows, std::int64_t columns, std::int64_t nonzeros, DType dtype, Storage storage) {
  const Format format = storage.format();
  const std::int64_t weights = rows * columns;
  const auto wants_bitmap = [&](bool pays) { return format == Format::kAuto ? pays : format == Format::kBitmap; };
  // A bitmap takes a bit for each weight. Against plain values, it must save a fifth of the bytes to pay for decoding.
  switch (storage.values()) {
    case Values::kInt8:
      return {wants_bitmap(3 * nonzeros <= 2 * weights) ? Mask::kBitmap : Mask::kDense, ValueCode::kInt8};
    case Values::kInt4:
      return {Mask::kDense, ValueCode::kInt4};
    case Values::kFp8:
      return {Mask::kDense, ValueCode::kFp8};
    case Values::kExact:
      break;
  }
  const double density = static_cast<double>(nonzeros) / static_cast<double>(weights);
  if (format == Format::kThreeLayer && !format::is_unpruned(density)) return {.mask = Mask::kThreeLayer};
  // `Format::kDense` is the baseline that sparse formats are measured against, so it keeps a pruned matrix in 16 bits.
  const bool full = 256 * (weights - nonzeros) <= weights;
  const bool planes = dtype == DType::kBFloat16 && (full || format != Format::kDense);
  const bool pays = planes ? weights + (16 * nonzeros) < 12 * weights : 4 * nonzeros <= 3 * weights;
  if (wants_bitmap(pays)) return {.mask = Mask::kBitmap};
  return {Mask::kDense, planes ? ValueCode::kBits12 : ValueCode::kBits16};
}

std::int64_t tile_count(std::int64_t rows, std::int64_t columns) {
  return ceil_div<std::int64_t>(rows, format::kTileRows) * ceil_div<std::int64_t>(columns, format::kTileColumns);
}

std::int64_t packed_bytes(std::int64_t rows, std::int64_t columns, std::int64_t nonzeros, DType dtype,
                          Storage storage) {
  if (const auto rounding = format::rounding_of(storage.values(), static_cast<int>(columns)))
    return packed_bytes(rows, columns, nonzeros, dtype, storage.format(), *rounding);
  const Codec codec = choose_codec(rows, columns, nonzeros, dtype, storage);
  if (has_slots(codec)) {
    // A move takes a byte, and about a fifth of the non-zeros move. Those past half of the weights find no slot.
    const std::int64_t outliers = std::max<std::int64_t>(0, nonzeros - (rows * columns / 2));
    return (tile_count(rows, columns) * format::kRunsAt) + (nonzeros / 5) +
           (outliers * std::int64_t{sizeof(format::Outlier)});
  }
  const std::int64_t panels = ceil_div(rows, kPanelRows);
  const std::int64_t offset_bytes = panels * std::int64_t{sizeof(std::int64_t)};
  if (is_12_bit(codec)) return (panels * PlanesHead{}.panel_bytes(columns)) + offset_bytes;
  const std::int64_t values = is_bitmap(codec) ? nonzeros : panels * columns * kPanelRows;
  const std::int64_t mask_bytes = is_bitmap(codec) ? panels * columns * std::int64_t{sizeof(std::uint32_t)} : 0;
  const std::int64_t scale_bytes = is_quantized(codec) ? panels * kPanelRows * std::int64_t{sizeof(float)} : 0;
  return (values * traits_of(codec.values).bits / 8) + mask_bytes + scale_bytes + offset_bytes;
}

std::int64_t packed_bytes(std::int64_t rows, std::int64_t columns, std::int64_t nonzeros, DType dtype, Format format,
                          const format::Quantization& quantization) {
  if (value_code_of(quantization) == ValueCode::kInt8)
    return packed_bytes(rows, columns, nonzeros, dtype, storage_of_int8(format));
  // Checkpoints nearly always have 16-bit scales for integer levels, and often float32 ones for blocks of FP8.
  const bool wide_scales = quantization.type == format::LevelType::kFp8 && quantization.group_size != 0;
  const GroupedSizes sizes(quantization, rows, columns);
  return ((sizes.scales_at + (sizes.scale_count * (wide_scales ? 2 : 1))) * std::int64_t{sizeof(Half)}) +
         (ceil_div(rows, kPanelRows) * std::int64_t{sizeof(std::int64_t)}) +
         static_cast<std::int64_t>(std::span(quantization.column_order).size_bytes());
}

Storage storage_of_int8(Format format) {
  return {format == Format::kThreeLayer ? Format::kAuto : format, Values::kInt8};
}

}  // namespace halfweight::cpu
