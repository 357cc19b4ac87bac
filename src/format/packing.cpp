#include "format/packing.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/parallel.h"
#include "base/text.h"

namespace halfweight::format {
namespace {

// An outlier costs the GEMM as much time as reading this many bits; more in a bitmap, whose decoder is already busy.
constexpr double kDenseOutlierCost = 1000;
constexpr double kBitmapOutlierCost = 2000;
constexpr double kBitmapOverhead = 8.0 * kLowPlaneAt / (kTileRows * kTileColumns);

bool is_two_four(std::span<const RowSummary> rows) {
  return std::ranges::all_of(rows, [](const RowSummary& row) { return row.surplus == 0; });
}

/// Whether `Format::kAuto` takes the sparse tensor cores. In bfloat16, a 12-bit bitmap is smaller and decodes faster.
bool prefers_slots(bool two_four, DType dtype) { return two_four && dtype == DType::kFloat16; }

Packing index_tiles(Codec codec, std::span<const StripCounts> counts) {
  Packing packing{.codec = codec, .starts = {0}};
  for (std::size_t strip = 0; strip < counts.size(); strip += kStrips) {
    const int bytes = lay_out_tile(codec, &counts[strip]).end;
    packing.starts.push_back(packing.starts.back() + (bytes / kTileAlignment));
    packing.largest_tile = std::max(packing.largest_tile, bytes);
  }
  for (const StripCounts& strip : counts) {
    packing.outliers += strip.outliers;
    packing.moves += strip.moves;
    packing.dummies += strip.dummies;
  }
  return packing;
}

/// The scale that a row stores as `top_scale`: its only one, or the power of two at or below its largest.
float reference_of(std::span<const float> scales) {
  constexpr float kLimit = 0x1p120F;  // From here on, the row's float32 scale could overflow.
  const float largest = std::abs(std::ranges::max(scales, {}, [](float scale) { return std::abs(scale); }));
  if (largest >= kLimit) {
    throw ScaleTooLarge(text("a scale of ", largest, " is too large for the GPU's kernels; use --device cpu"));
  }
  if (scales.size() == 1) return scales[0];
  return std::ldexp(1.0F, std::ilogb(std::max(largest, std::numeric_limits<float>::min())));
}

}  // namespace

Codec choose_codec(std::span<const RowSummary> rows, int columns, DType dtype, Storage storage) {
  if (const auto rounding = rounding_of(storage.values(), columns)) return {.values = value_code_of(*rounding)};
  double nonzeros = 0;
  double outside = 0;
  double scattered_zeros = 0;
  for (const RowSummary& row : rows) {
    nonzeros += row.nonzeros;
    outside += row.outside;
    if (row.nonzeros > 0) scattered_zeros += columns - row.nonzeros;
  }
  const double weights = static_cast<double>(rows.size()) * columns;
  Format format = storage.format();
  const bool two_four = is_two_four(rows);
  if (format == Format::kThreeLayer && is_unpruned(nonzeros / weights)) format = Format::kAuto;
  if (format == Format::kThreeLayer || (storage == Format::kAuto && prefers_slots(two_four, dtype))) {
    return {.mask = two_four ? Mask::kTwoFour : Mask::kThreeLayer};
  }

  const auto bits = [&](Codec codec) {
    const int value_bits = traits_of(codec.values).bits;
    return is_bitmap(codec) ? (kBitmapOverhead * weights) + (value_bits * nonzeros) : value_bits * weights;
  };
  const auto cost = [&](Codec codec) {
    // `Format::kDense` is the baseline that sparse formats are measured against, so it keeps a pruned matrix in 16
    // bits.
    const double outliers = is_12_bit(codec) ? outside + (format == Format::kDense ? scattered_zeros : 0) : 0;
    return bits(codec) + ((is_bitmap(codec) ? kBitmapOutlierCost : kDenseOutlierCost) * outliers);
  };
  // If weights like these would take 12 bits unpruned, their zeros must not push them into a larger 16-bit codec.
  const bool fits_12_bits = dtype == DType::kBFloat16 && kDenseOutlierCost * outside < (16 - 12) * nonzeros;
  std::vector<std::pair<double, Codec>> candidates;
  for (const auto& [name, codec] : kCodecs) {
    if (has_slots(codec) || is_grouped(codec)) continue;
    if (!supports(codec, dtype) || traits_of(codec.values).option != storage.values()) continue;
    const bool grows = fits_12_bits && !is_12_bit(codec) && bits(codec) > 12 * weights;
    const bool wanted = format == Format::kAuto ? !grows : is_bitmap(codec) == (format == Format::kBitmap);
    if (wanted) candidates.emplace_back(cost(codec), codec);
  }
  return std::ranges::min(candidates).second;
}

Packing plan_packing(Codec codec, std::span<const RowSummary> rows, DType dtype, const StripCounter& count_strips) {
  if (codec.mask == Mask::kTwoFour && !is_two_four(rows)) codec.mask = Mask::kThreeLayer;
  Packing packing = index_tiles(codec, count_strips(codec));
  if (is_12_bit(codec) && packing.largest_tile > kMaxTileBytes) {
    codec.values = ValueCode::kBits16;
    packing = index_tiles(codec, count_strips(codec));
  }
  if (has_row_scales(codec)) {
    packing.scales.resize(round_up<std::size_t>(rows.size(), kTileRows));
    std::ranges::transform(rows, packing.scales.begin(),
                           [&](const RowSummary& row) { return row_scale(codec.values, row, dtype); });
  }
  return packing;
}

Packing plan_gpu_packing(CodecChoice choice, std::span<const RowSummary> rows, int columns, DType dtype,
                         const StripCounter& count_strips) {
  const auto plan = [&](Storage storage) {
    return plan_packing(choose_codec(rows, columns, dtype, storage), rows, dtype, count_strips);
  };
  Packing packing = std::holds_alternative<Storage>(choice)
                        ? plan(std::get<Storage>(choice))
                        : plan_packing(std::get<Codec>(choice), rows, dtype, count_strips);
  if (packing.largest_tile > kMaxTileBytes) return plan(Format::kAuto);
  return packing;
}

std::optional<Quantization> rounding_of_choice(CodecChoice choice, int columns) {
  if (const auto* storage = std::get_if<Storage>(&choice)) return rounding_of(storage->values(), columns);
  return rounding_of(std::get<Codec>(choice), columns);
}

Codec choose_grouped_codec(ValueCode values, CodecChoice choice, const std::function<bool()>& is_two_four) {
  const Codec sparse{Mask::kTwoFour, values};
  const auto* const storage = std::get_if<Storage>(&choice);
  const bool allowed = storage != nullptr ? storage->format() != Format::kDense : std::get<Codec>(choice) == sparse;
  return allowed && index_of(sparse) < kCodecs.size() && is_two_four() ? sparse : Codec{Mask::kDense, values};
}

Packing plan_grouped_packing(Codec codec, const QuantizedView& matrix, DType dtype) {
  Packing packing{.codec = codec,
                  .scales = std::vector<float>(round_up(matrix.rows, kTileRows)),
                  .group_layout = {.mask = codec.mask},
                  .references = std::vector<float>(matrix.rows)};
  const int groups = matrix.groups();
  std::atomic<bool> has_low_parts = false;
  parallel_for(matrix.rows, [&](std::int64_t row) {
    const std::span scales(matrix.scales + (row * groups), groups);
    const float reference = packing.references[row] = reference_of(scales);
    packing.scales[row] = std::ldexp(
        reference, -top_exponent(matrix.type, dtype) - level_unit(matrix.type, dtype, static_cast<int>(row)));
    const auto is_wide = [&](float scale) { return StoredScale(scale, reference, matrix.type, dtype).low != 0; };
    if (!has_low_parts && std::ranges::any_of(scales, is_wide)) has_low_parts = true;
  });

  if (groups > 1 || matrix.type != LevelType::kFp8) {
    packing.group_layout.fields = matrix.zero_points == nullptr ? GroupFields::kScales : GroupFields::kZeroPoints;
    if (has_low_parts) packing.group_layout.fields = GroupFields::kLowParts;
    packing.group_layout.records = groups == 1 ? 1 : kTileColumns / std::gcd(matrix.group_columns, kTileColumns);
  }
  packing.largest_tile = grouped_tile_bytes(matrix.type, packing.group_layout);
  const int tiles = ceil_div(matrix.rows, kTileRows) * ceil_div(matrix.columns, kTileColumns);
  for (std::uint32_t tile = 0; std::cmp_less_equal(tile, tiles); ++tile) {
    packing.starts.push_back(tile * (packing.largest_tile / kTileAlignment));
  }
  return packing;
}

Packing plan_int8_packing(const QuantizedView& matrix, DType dtype, Format format, const StripCounter& count_strips) {
  std::vector<RowSummary> rows(matrix.rows);
  parallel_for(matrix.rows, [&](std::int64_t row) {
    const std::span levels(matrix.levels + (row * matrix.columns), matrix.columns);
    rows[row].nonzeros = matrix.columns - static_cast<int>(std::ranges::count(levels, kLevelBias));
  });
  const Storage storage(format == Format::kThreeLayer ? Format::kAuto : format, Values::kInt8);
  Packing packing = plan_gpu_packing(storage, rows, matrix.columns, dtype, count_strips);
  for (int row = 0; row < matrix.rows; ++row) packing.scales[row] = matrix.scales[row] / kLevelUnit;
  return packing;
}

}  // namespace halfweight::format
