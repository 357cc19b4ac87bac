#include "format/reference.h"

#include <array>
#include <cstring>

#include "base/parallel.h"

namespace halfweight::format {
namespace {

using Step = std::array<std::array<Half, kElements>, kLanes>;

template <typename T>
T read(const std::uint8_t* tile, int offset) {
  T value;
  std::memcpy(&value, tile + offset, sizeof value);
  return value;
}

Half join(unsigned low, unsigned high) { return static_cast<Half>(low | ((high & 0xFFU) << 8U)); }
unsigned widen(unsigned code) { return (code & kCodeBits) | kCodeBase; }

Step decode_bitmap(Codec codec, const std::uint8_t* tile, const StripHeader& header, int strip, int step) {
  Step values{};
  int position = read<std::uint16_t>(tile, position_at(strip, step)) + kWindowLead;
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto mask = read<std::uint32_t>(tile, mask_at(strip, step / kStepsPerWord, lane));
    for (int i = 0; i < kElements; ++i) {
      const int element = streamed_element(i);
      if (((mask >> mask_bit(step, element)) & 1U) == 0) continue;
      const int at = header.origin + position;
      const int shift = code_shift(strip);
      const unsigned high =
          is_12_bit(codec) ? widen(shift > 0 ? read<std::uint16_t>(tile, at) >> shift : tile[at]) : tile[at];
      values[lane][element] = join(tile[kLowOrigin + position], high);
      ++position;
    }
  }
  return values;
}

Step decode_dense(Codec codec, const std::uint8_t* tile, int strip, int step) {
  if (!is_12_bit(codec)) return read<Step>(tile, dense16_at(strip, step, 0));
  Step values{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto codes = read<std::uint32_t>(tile, dense12_codes_at(strip, step, lane));
    for (int element = 0; element < kElements; ++element) {
      values[lane][element] = join(tile[dense12_low_at(strip, step, lane) + element],
                                   widen(std::rotr(codes, (element % 4 * 8) + (element / 4 * 4))));
    }
  }
  return values;
}

Step decode_step(Codec codec, const std::uint8_t* tile, int strip, int step) {
  const auto header = read<StripHeader>(tile, strip * int{sizeof(StripHeader)});
  Step values =
      is_bitmap(codec) ? decode_bitmap(codec, tile, header, strip, step) : decode_dense(codec, tile, strip, step);
  const int word = step / kStepsPerWord;
  for (int at = header.residuals[word]; at < header.residuals[word + 1]; at += sizeof(Residual)) {
    const auto residual = read<Residual>(tile, at);
    if (residual.place / kElements == step % kStepsPerWord) {
      values[residual.lane][residual.place % kElements] ^= residual.bits;
    }
  }
  return values;
}

void place_step(const HostMatrix& matrix, const Step& values, int first_row, int first_column, std::span<Half> out) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int element = 0; element < kElements; ++element) {
      const int row = first_row + element_row(lane, element);
      const int column = first_column + element_column(lane, element);
      if (row >= matrix.rows || column >= matrix.columns) continue;
      const Half value = values[lane][element];
      out[(static_cast<std::size_t>(row) * matrix.columns) + column] =
          is_12_bit(matrix.packing.codec) ? rescale(value, matrix.packing.scales[row]) : value;
    }
  }
}

}  // namespace

std::vector<RowSummary> summarize_rows(std::span<const Half> weights, int columns) {
  std::vector<RowSummary> rows(weights.size() / columns);
  parallel_for(std::ssize(rows), [&](std::int64_t row) {
    std::array<int, kExponents> histogram{};
    for (const Half value : weights.subspan(row * columns, columns)) {
      histogram[exponent_of(value)] += is_zero(value) ? 0 : 1;
    }
    rows[row] = summarize_row(histogram.data());
  });
  return rows;
}

std::vector<StripCounts> count_strips(const Source& source) {
  std::vector<StripCounts> counts(source.strips());
  parallel_for(std::ssize(counts), [&](std::int64_t i) { counts[i] = count_strip(source, static_cast<int>(i)); });
  return counts;
}

HostMatrix pack(std::span<const Half> weights, int columns, Codec codec) {
  const std::vector<RowSummary> rows = summarize_rows(weights, columns);
  Source source{
      .weights = weights.data(), .summaries = rows.data(), .rows = static_cast<int>(rows.size()), .columns = columns};
  std::vector<StripCounts> counts;
  HostMatrix matrix{.rows = source.rows, .columns = columns};
  matrix.packing = plan_packing(codec, rows, [&](Codec tried) {
    source.codec = tried;
    return counts = count_strips(source);
  });
  matrix.tiles.resize(matrix.packing.tile_bytes());
  for (const int half : {0, 1}) {
    parallel_for(source.strips() / 2, [&](std::int64_t i) {
      encode_strip(source, half, static_cast<int>(i), counts.data(), matrix.packing.starts.data(), matrix.tiles.data());
    });
  }
  return matrix;
}

std::vector<Half> unpack(const HostMatrix& matrix) {
  std::vector<Half> weights(static_cast<std::size_t>(matrix.rows) * matrix.columns);
  const int tiles_per_row = ceil_div(matrix.columns, kTileColumns);
  for (int tile = 0; tile + 1 < std::ssize(matrix.packing.starts); ++tile) {
    const std::uint8_t* bytes = &matrix.tiles[std::size_t{matrix.packing.starts[tile]} * kTileAlignment];
    for (int strip = 0; strip < kStrips; ++strip) {
      for (int step = 0; step < kSteps; ++step) {
        place_step(matrix, decode_step(matrix.packing.codec, bytes, strip, step),
                   (tile / tiles_per_row * kTileRows) + (strip * kStepSize),
                   (tile % tiles_per_row * kTileColumns) + (step * kStepSize), weights);
      }
    }
  }
  return weights;
}

}  // namespace halfweight::format
