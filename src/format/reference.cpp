#include "format/reference.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/parallel.h"
#include "format/reading.h"

namespace halfweight::format {
namespace {

using Step = std::array<std::array<Half, kElements>, kLanes>;
/// By lane and place: the steps of a word, or the slots of an operand.
using Word = std::array<std::array<Half, kPlaces>, kLanes>;
using Strip = std::array<std::array<Half, kTileColumns>, kStepSize>;

Half join(unsigned low, unsigned high) { return static_cast<Half>(low | ((high & 0xFFU) << 8U)); }
unsigned widen(unsigned code) { return (code & kCodeBits) | kCodeBase; }
/// In two's complement.
Half level_of(int byte) { return static_cast<Half>(byte - kLevelBias); }

Step decode_bitmap(Codec codec, const std::uint8_t* tile, const StripHeader& header, int strip, int step) {
  Step values{};
  int position = read<std::uint16_t>(tile, position_at(strip, step)) + kWindowLead;
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto mask = read<std::uint32_t>(tile, mask_at(strip, step / kStepsPerWord, lane));
    for (int i = 0; i < kElements; ++i) {
      const int element = streamed_element(i);
      if (((mask >> mask_bit(step, element)) & 1U) == 0) continue;
      if (is_8_bit(codec)) {
        values[lane][element] = level_of(tile[kLowOrigin + position++]);
        continue;
      }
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
  if (codec == Codec::kDense16) return read<Step>(tile, dense16_at(strip, step, 0));
  Step values{};
  for (int lane = 0; lane < kLanes; ++lane) {
    if (is_8_bit(codec)) {
      std::ranges::transform(std::span(tile + dense8_at(strip, step, lane), kElements), values[lane].begin(), level_of);
      continue;
    }
    const auto codes = read<std::uint32_t>(tile, dense12_codes_at(strip, step, lane));
    for (int element = 0; element < kElements; ++element) {
      values[lane][element] = join(tile[dense12_low_at(strip, step, lane) + element],
                                   widen(std::rotr(codes, (element % 4 * 8) + (element / 4 * 4))));
    }
  }
  return values;
}

void apply_residuals(const std::uint8_t* tile, const StripHeader& header, int word, Word& values) {
  for_each_residual(tile, header, word,
                    [&](const Residual& residual) { values[residual.lane][residual.place] ^= residual.bits; });
}

Word decode_word(Codec codec, const std::uint8_t* tile, const StripHeader& header, int strip, int word) {
  Word values{};
  for (int i = 0; i < kStepsPerWord; ++i) {
    const int step = (word * kStepsPerWord) + i;
    const Step decoded =
        is_bitmap(codec) ? decode_bitmap(codec, tile, header, strip, step) : decode_dense(codec, tile, strip, step);
    for (int lane = 0; lane < kLanes; ++lane)
      std::ranges::copy(decoded[lane], &values[lane][std::size_t{kElements} * i]);
  }
  apply_residuals(tile, header, word, values);
  return values;
}

Strip decode_words(Codec codec, const std::uint8_t* tile, const StripHeader& header, int strip) {
  Strip weights{};
  for (int word = 0; word < kWords; ++word) {
    const Word values = decode_word(codec, tile, header, strip, word);
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int place = 0; place < kPlaces; ++place) {
        const int step = (word * kStepsPerWord) + (place / kElements);
        const int element = place % kElements;
        weights[element_row(lane, element)][(step * kStepSize) + element_column(lane, element)] = values[lane][place];
      }
    }
  }
  return weights;
}

Strip decode_layers(const std::uint8_t* tile, const StripHeader& header, int strip) {
  Word first{};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int place = 0; place < kPlaces; ++place) {
      first[lane][place] = read<Half>(tile, operand_at(strip) + slot_offset(lane, place));
    }
  }
  Word second{};
  for_each_move(tile, strip, [&](int holder, int home) {
    second[slot_lane(home)][slot_place(home)] = std::exchange(first[slot_lane(holder)][slot_place(holder)], 0);
  });
  for (int word = 0; word < kWords; ++word) apply_residuals(tile, header, word, second);

  Strip weights{};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int place = 0; place < kPlaces; ++place) {
      const auto metadata =
          read<std::uint32_t>(tile, metadata_at(strip, slot_word(place), slot_metadata_lane(lane, place)));
      const int bit = slot_metadata_bit(lane, place);
      Half* group = &weights[slot_row(lane, place)][group_column(lane, place)];
      group[(metadata >> bit) % kGroupSize] = first[lane][place];
      group[(complement(metadata) >> bit) % kGroupSize] = second[lane][place];
    }
  }
  return weights;
}

Half weight_of(const HostMatrix& matrix, int row, Half decoded) {
  const Packing& packing = matrix.packing;
  if (!has_row_scales(packing.codec)) return decoded;
  if (is_12_bit(packing.codec)) return rescale(decoded, packing.scales[row]);
  return to_half(dequantize(static_cast<std::int8_t>(decoded), packing.scales[row]), matrix.dtype);
}

}  // namespace

std::vector<RowSummary> summarize_rows(std::span<const Half> weights, int columns) {
  std::vector<RowSummary> rows(weights.size() / columns);
  parallel_for(std::ssize(rows), [&](std::int64_t row) {
    std::array<int, kExponents> histogram{};
    int surplus = 0;
    Half largest = 0;
    for (int column = 0; column < columns; column += kGroupSize) {
      const Group group(&weights[row * columns], column, columns);
      surplus += group.surplus();
      for (int i = 0; i < kGroupSize; ++i) {
        histogram[exponent_of(group[i])] += group[i] == 0 ? 0 : 1;
        largest = std::max(largest, magnitude_of(group[i]));
      }
    }
    rows[row] = summarize_row(histogram.data(), surplus, largest);
  });
  return rows;
}

std::vector<StripCounts> count_strips(const Source& source) {
  std::vector<StripCounts> counts(source.strips());
  parallel_for(std::ssize(counts), [&](std::int64_t i) { counts[i] = count_strip(source, static_cast<int>(i)); });
  return counts;
}

HostMatrix pack(std::span<const Half> weights, int columns, Codec codec, DType dtype) {
  const std::vector<RowSummary> rows = summarize_rows(weights, columns);
  Source source{.weights = weights.data(),
                .summaries = rows.data(),
                .rows = static_cast<int>(rows.size()),
                .columns = columns,
                .dtype = dtype};
  std::vector<StripCounts> counts;
  HostMatrix matrix{.rows = source.rows, .columns = columns, .dtype = dtype};
  matrix.packing = plan_packing(codec, rows, dtype, [&](Codec tried) {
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
  const Packing& packing = matrix.packing;
  const Source shape{.rows = matrix.rows, .columns = matrix.columns};
  for (int index = 0; index < shape.strips(); ++index) {
    const std::uint8_t* tile = &matrix.tiles[std::size_t{packing.starts[index / kStrips]} * kTileAlignment];
    const int strip = index % kStrips;
    const StripHeader header = header_of(tile, strip);
    const Strip values = has_slots(packing.codec) ? decode_layers(tile, header, strip)
                                                  : decode_words(packing.codec, tile, header, strip);
    for (int i = 0, row = shape.first_row(index); i < kStepSize && row < matrix.rows; ++i, ++row) {
      for (int j = 0, column = shape.first_column(index); j < kTileColumns && column < matrix.columns; ++j, ++column) {
        weights[(static_cast<std::size_t>(row) * matrix.columns) + column] = weight_of(matrix, row, values[i][j]);
      }
    }
  }
  return weights;
}

}  // namespace halfweight::format
