#include "backend/cpu/matrix.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "backend/cpu/groups.h"
#include "backend/cpu/panels.h"
#include "backend/cpu/planes.h"
#include "backend/cpu/slots.h"
#include "base/parallel.h"
#include "base/portable.h"
#include "format/host_packer.h"
#include "format/survey.h"

namespace halfweight::cpu {
namespace {

constexpr std::int64_t kSampledRows = 16;
/// A slice stays in the last-level cache between being read and being packed.
constexpr std::int64_t kSliceValues = 1 << 22;

/// The estimate that admitted the model may have been low, and other programs take memory too.
void require_slice_memory(std::int64_t values) {
  if (values >= kSliceValues) require_weight_memory(values * std::int64_t{sizeof(Half)});
}

}  // namespace

RowReader reader_of(const PlannedMatrix& planned, const TensorSource& tensors, DType dtype) {
  return [&, dtype](std::int64_t first_row, std::span<Half> out) { planned.read_rows(tensors, first_row, dtype, out); };
}

std::int64_t estimate_nonzeros(std::int64_t rows, std::int64_t columns, const RowReader& read) {
  const std::int64_t samples = std::min(rows, kSampledRows);
  std::vector<Half> sample(samples * columns);
  for (std::int64_t i = 0; i < samples; ++i) read(i * rows / samples, std::span(sample).subspan(i * columns, columns));
  return format::count_nonzeros(sample) * rows / samples;
}

void require_weight_memory(std::int64_t bytes) {
  require_memory(bytes, "the model's weights", "close other programs, or use a smaller or sparser model");
}

Matrix::Matrix(std::int64_t rows, std::int64_t columns, DType dtype, Storage storage, const RowReader& read)
    : view_{.dtype = dtype, .rows = rows, .columns = columns} {
  const std::optional<format::Quantization> rounding = format::rounding_of(storage.values(), static_cast<int>(columns));
  if (!rounding) {
    choose_and_pack(read, storage);
    return;
  }
  std::vector<Half> weights;
  pack_groups(*rounding, [&](std::int64_t first_row, std::int64_t count, format::QuantizedRows& out) {
    weights.resize(count * columns);
    read(first_row, weights);
    out = format::quantize(*rounding, weights, static_cast<int>(columns), dtype);
  });
}

Matrix::Matrix(std::int64_t rows, std::int64_t columns, DType dtype, Format format,
               const format::Quantization& quantization, const LevelReader& read)
    : view_{.dtype = dtype, .rows = rows, .columns = columns} {
  if (value_code_of(quantization) != ValueCode::kInt8) {
    pack_groups(quantization, read);
    return;
  }
  reads_levels_ = true;
  scales_.resize(round_up(rows, kPanelRows));
  const std::vector<std::int32_t>& order = quantization.column_order;
  const auto read_levels = [&](std::int64_t first_row, std::span<Half> out) {
    format::QuantizedRows part;
    read(first_row, std::ssize(out) / columns, part);
    for (std::int64_t r = 0; r < std::ssize(part.scales); ++r) {
      scales_[first_row + r] = part.scales[r] / format::kLevelUnit;
      for (std::int64_t c = 0; c < columns; ++c)
        out[(r * columns) + (order.empty() ? c : order[c])] = part.levels[(r * columns) + c] ^ format::kLevelBias;
    }
  };
  choose_and_pack(read_levels, storage_of_int8(format));
}

void Matrix::choose_and_pack(const RowReader& read, Storage storage) {
  const auto codec_for = [&](std::int64_t nonzeros) {
    return choose_codec(view_.rows, view_.columns, nonzeros, view_.dtype, storage);
  };
  // Packing counts the non-zeros, so the source is read twice only if the estimate falls on the wrong side.
  const Codec expected = codec_for(estimate_nonzeros(view_.rows, view_.columns, read));
  pack(read, expected);
  if (codec_for(nonzeros_) != expected) pack(read, codec_for(nonzeros_));
  // The 12-bit code's escapes cost time as well as bytes, so a matrix with many of them is faster in 16 bits.
  constexpr std::int64_t kMostBits = 13;
  const std::int64_t positions = round_up(view_.rows, kPanelRows) * view_.columns;
  if (is_12_bit(view_.codec) && 8 * bytes() > kMostBits * positions) pack(read, {Mask::kDense, ValueCode::kBits16});
}

std::int64_t Matrix::bytes() const {
  const std::size_t masks = is_bitmap(view_.codec) ? offsets_.size() * view_.columns : 0;
  return static_cast<std::int64_t>((value_count_ * sizeof(Half)) + (masks * sizeof(std::uint32_t)) +
                                   std::span(offsets_).size_bytes() + std::span(scales_).size_bytes() +
                                   std::span(column_order_).size_bytes());
}

void Matrix::pack(const RowReader& read, Codec codec) {
  view_.codec = codec;
  view_.codes_zeros = false;
  masks_ = {};
  offsets_.clear();
  nonzeros_ = 0;
  outliers_ = 0;
  value_count_ = 0;
  if (has_slots(codec)) {
    pack_tiles(read);
  } else {
    pack_panels(read);
  }
  values_.shrink(value_count_ + kPanelRows);
  view_.values = values_.data();
  view_.offsets = offsets_.data();
  view_.masks = masks_.data();
  view_.scales = scales_.data();
}

void Matrix::pack_tiles(const RowReader& read) {
  // The largest tile is one with no zeros, which stores half of its weights as outliers.
  constexpr std::int64_t kMostTileValues =
      (format::kRunsAt + (sizeof(format::Outlier) * format::kStrips * format::kSlots)) / sizeof(Half);
  constexpr std::int64_t kAlignmentValues = format::kTileAlignment / sizeof(Half);
  const std::int64_t columns = view_.columns;
  values_ = Buffer<Half>((tile_count(view_.rows, columns) * kMostTileValues) + kPanelRows, Paging::kHuge);
  view_.codec.mask = Mask::kTwoFour;

  const auto slice_rows =
      std::min(view_.rows, round_up<std::int64_t>(ceil_div(kSliceValues, columns), format::kTileRows));
  Buffer<Half> buffer(slice_rows * columns, Paging::kHuge);
  for (std::int64_t first = 0; first < view_.rows; first += slice_rows) {
    const std::span<Half> slice(buffer.data(), std::min(slice_rows, view_.rows - first) * columns);
    read(first, slice);
    require_slice_memory(std::ssize(slice));
    const format::HostMatrix packed = format::pack(slice, static_cast<int>(columns), {.mask = Mask::kTwoFour});
    if (packed.packing.codec.mask == Mask::kThreeLayer) view_.codec = packed.packing.codec;
    for (const std::uint32_t start : std::span(packed.packing.starts).first(packed.packing.starts.size() - 1)) {
      offsets_.push_back(value_count_ + (start * kAlignmentValues));
    }
    std::memcpy(values_.data() + value_count_, packed.tiles.data(), packed.tiles.size());
    value_count_ += packed.packing.starts.back() * kAlignmentValues;
    nonzeros_ += format::count_nonzeros(slice);
    outliers_ += packed.packing.outliers;
  }
}

void Matrix::pack_panels(const RowReader& read) {
  const bool bitmap = is_bitmap(view_.codec);
  const bool planes = is_12_bit(view_.codec);
  const std::int64_t columns = view_.columns;
  const std::int64_t panels = ceil_div(view_.rows, kPanelRows);
  const std::int64_t panel_values = kPanelRows * columns;
  const auto size_of = [&](std::int64_t nonzeros, PlanesHead head) {
    if (planes) return head.panel_bytes(columns) / std::int64_t{sizeof(Half)};
    return ceil_div<std::int64_t>((bitmap ? nonzeros : panel_values) * traits_of(view_.codec.values).bits, 16);
  };
  // The buffer has room for the worst case. Its unused pages take no memory.
  const std::int64_t most = size_of(panel_values, {.escapes = static_cast<std::uint32_t>(columns)});
  values_ = Buffer<Half>(kPanelRows + (panels * most) + kPanelRows, Paging::kHuge);
  if (bitmap) {
    masks_ = Buffer<std::uint32_t>(panels * columns, Paging::kHuge);
    value_count_ = kPanelRows;
  }
  offsets_.resize(panels);
  if (is_quantized(view_.codec)) scales_.resize(panels * kPanelRows);

  const std::int64_t slice_panels =
      std::min(panels, round_up<std::int64_t>(ceil_div(kSliceValues, panel_values), thread_count()));
  Buffer<Half> slice(slice_panels * panel_values, Paging::kHuge);
  std::vector<std::int64_t> counts(slice_panels);
  std::vector<PlanesHead> heads(slice_panels);
  for (std::int64_t first = 0; first < panels; first += slice_panels) {
    const std::int64_t count = std::min(slice_panels, panels - first);
    parallel_for(count, [&](std::int64_t i) {
      const std::span<Half> panel(slice.data() + (i * panel_values), panel_values);
      const std::int64_t row = (first + i) * kPanelRows;
      const std::int64_t present = std::min(kPanelRows, view_.rows - row) * columns;
      read(row, panel.first(present));
      std::ranges::fill(panel.subspan(present), 0);
      counts[i] = format::count_nonzeros(panel);
      if (!planes) return;
      // The padding repeats real rows. Its sums are never used, and zeros would slow the whole matrix's decoding.
      for (std::int64_t at = present; at < panel_values; ++at) panel[at] = panel[at - present];
      heads[i] = survey_planes(panel, present - counts[i]);
    });
    for (std::int64_t i = 0; i < count; ++i) {
      offsets_[first + i] = value_count_;
      value_count_ += size_of(counts[i], heads[i]);
      nonzeros_ += counts[i];
      view_.codes_zeros = view_.codes_zeros || heads[i].codes_zeros;
    }
    require_slice_memory(count * panel_values);
    parallel_for(count, [&](std::int64_t i) {
      const Half* rows = slice.data() + (i * panel_values);
      Half* values = values_.data() + offsets_[first + i];
      std::uint32_t* masks = bitmap ? masks_.data() + ((first + i) * columns) : nullptr;
      switch (view_.codec.values) {
        case ValueCode::kBits16:
          return copy_panel(rows, columns, values, masks);
        case ValueCode::kInt4:
        case ValueCode::kFp4:
        case ValueCode::kFp8:
        case ValueCode::kGroupedInt8:
          throw std::logic_error("a grouped codec is packed from levels");
        case ValueCode::kInt8:
          if (reads_levels_) return copy_level_panel(rows, columns, reinterpret_cast<std::int8_t*>(values), masks);
          return quantize_panel(rows, columns, view_.dtype, reinterpret_cast<std::int8_t*>(values), masks,
                                &scales_[(first + i) * kPanelRows]);
        case ValueCode::kBits12:
          std::vector<Half> transposed(panel_values);
          copy_panel(rows, columns, transposed.data(), nullptr);
          pack_planes(transposed, heads[i], values);
      }
    });
  }
}

void Matrix::pack_groups(const format::Quantization& quantization, const LevelReader& read) {
  // Checkpoints that store their matrices transposed are read fastest in ranges of this many rows.
  constexpr std::int64_t kRowMultiple = 128;
  const auto columns = static_cast<int>(view_.columns);
  view_.codec = {.values = value_code_of(quantization)};
  const GroupedSizes sizes(quantization, view_.rows, columns);
  column_order_ = quantization.column_order;
  offsets_.resize(ceil_div(view_.rows, kPanelRows));
  for (std::int64_t panel = 0; panel < std::ssize(offsets_); ++panel) offsets_[panel] = panel * sizes.panel;
  values_ = Buffer<Half>(sizes.scales_at + (2 * sizes.scale_count) + kPanelRows, Paging::kHuge);
  view_.values = values_.data();
  view_.offsets = offsets_.data();
  view_.groups = {.size = quantization.group_columns(columns),
                  .count = quantization.groups(columns),
                  .has_zero_points = quantization.has_zero_points,
                  .zero_points_at = sizes.zero_points_at,
                  .scales_at = sizes.scales_at,
                  .column_order = column_order_.empty() ? nullptr : column_order_.data()};

  const std::int64_t slice_rows = round_up(ceil_div(kSliceValues, view_.columns), kRowMultiple);
  format::QuantizedRows slice;
  for (std::int64_t first = 0; first < view_.rows; first += slice_rows) {
    const std::int64_t count = std::min(slice_rows, view_.rows - first);
    read(first, count, slice);
    require_slice_memory(count * columns);
    const format::QuantizedView rows = view_of(quantization, slice, columns);
    parallel_for(ceil_div(count, kPanelRows), [&](std::int64_t i) {
      pack_grouped_panel(rows, static_cast<int>(i * kPanelRows), view_, (first / kPanelRows) + i, values_.data());
    });
  }
  view_.groups.scale_type = narrow_scales(values_.data() + sizes.scales_at, sizes.scale_count);
  value_count_ = sizes.scales_at + (sizes.scale_count * halves_per_scale(view_.groups.scale_type));
  values_.shrink(value_count_ + kPanelRows);
}

void Matrix::read_row(std::int64_t row, float* out) const {
  if (!has_slots(view_.codec)) return read_panel_row(view_, row, out);
  PanelBlock block{};
  for (std::int64_t c = 0; c < view_.columns; ++c) {
    if (c % format::kTileColumns == 0) expand_slots(view_, row / kPanelRows, c, block);
    out[c] = to_float(block[(c % format::kTileColumns * kPanelRows) + (row % kPanelRows)], view_.dtype);
  }
}

std::int64_t packed_bytes(const PlannedMatrix& planned, std::int64_t nonzeros, DType dtype) {
  return planned.quantization ? packed_bytes(planned.rows(), planned.columns, nonzeros, dtype, planned.storage.format(),
                                             *planned.quantization)
                              : packed_bytes(planned.rows(), planned.columns, nonzeros, dtype, planned.storage);
}

Matrix load_matrix(const PlannedMatrix& planned, const TensorSource& tensors, DType dtype) {
  if (planned.quantization) {
    const auto read = [&](std::int64_t first_row, std::int64_t rows, QuantizedRows& out) {
      planned.read_quantized(tensors, first_row, rows, out);
    };
    return {planned.rows(), planned.columns, dtype, planned.storage.format(), *planned.quantization, read};
  }
  return {planned.rows(), planned.columns, dtype, planned.storage, reader_of(planned, tensors, dtype)};
}

}  // namespace halfweight::cpu
