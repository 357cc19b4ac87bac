// A slow decoder of packed tiles: the reference for the encoder and for the GPU's decoders.
#pragma once

#include <array>
#include <cmath>
#include <utility>

#include "format/grouped_decoding.h"
#include "format/host_packer.h"
#include "format/reading.h"

namespace halfweight::format {

/// By lane and place: the steps of a word, or the slots of an operand.
using Word = std::array<std::array<Half, kPlaces>, kLanes>;
using Strip = std::array<std::array<Half, kTileColumns>, kStepSize>;

inline Half join(unsigned low, unsigned high) { return static_cast<Half>(low | ((high & 0xFFU) << 8U)); }
inline unsigned widen(unsigned code) { return (code & kCodeBits) | kCodeBase; }
/// In two's complement.
inline Half level_of(unsigned byte) { return static_cast<Half>(byte - kLevelBias); }

inline Half bitmap_value(ValueCode code, const std::uint8_t* tile, const StripHeader& header, int strip, int position) {
  const unsigned low = tile[kLowOrigin + position];
  const int at = header.origin + position;
  switch (code) {
    case ValueCode::kBits12:
      return join(low, widen(code_shift(strip) > 0 ? read<std::uint16_t>(tile, at) >> code_shift(strip) : tile[at]));
    case ValueCode::kInt8:
      return level_of(low);
    case ValueCode::kBits16:
    case ValueCode::kInt4:
    case ValueCode::kFp8:
    case ValueCode::kGroupedInt8:
    case ValueCode::kFp4:
      break;
  }
  return join(low, tile[at]);
}

inline Half dense_value(ValueCode code, const std::uint8_t* tile, int strip, int step, int lane, int element) {
  switch (code) {
    case ValueCode::kBits12:
      return join(tile[dense12_low_at(strip, step, lane) + element],
                  widen(std::rotr(read<std::uint32_t>(tile, dense12_codes_at(strip, step, lane)),
                                  (element % 4 * 8) + (element / 4 * 4))));
    case ValueCode::kInt8:
      return level_of(tile[dense8_at(strip, step, lane) + element]);
    case ValueCode::kBits16:
    case ValueCode::kInt4:
    case ValueCode::kFp8:
    case ValueCode::kGroupedInt8:
    case ValueCode::kFp4:
      break;
  }
  return read<Half>(tile, dense16_at(strip, step, lane) + (2 * element));
}

inline void apply_outliers(const std::uint8_t* tile, const StripHeader& header, int word, Word& values) {
  for_each_outlier(tile, header, word,
                   [&](const Outlier& outlier) { values[outlier.lane][outlier.place] ^= outlier.bits; });
}

inline Word decode_word(Codec codec, const std::uint8_t* tile, const StripHeader& header, int strip, int word) {
  Word values{};
  for (int step = word * kStepsPerWord; step < (word + 1) * kStepsPerWord; ++step) {
    int position = is_bitmap(codec) ? read<std::uint16_t>(tile, position_at(strip, step)) + kWindowLead : 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < kElements; ++i) {
        const int element = streamed_element(i);
        Half& value = values[lane][(step % kStepsPerWord * kElements) + element];
        if (!is_bitmap(codec)) {
          value = dense_value(codec.values, tile, strip, step, lane, element);
          if ((header.outliers[word == 0 ? 0 : kWords] & kHasZeros) != 0 && value == kZeroCode) value = 0;
        } else if (((read<std::uint32_t>(tile, mask_at(strip, word, lane)) >> mask_bit(step, element)) & 1U) != 0) {
          value = bitmap_value(codec.values, tile, header, strip, position++);
        }
      }
    }
  }
  apply_outliers(tile, header, word, values);
  return values;
}

inline Strip decode_words(Codec codec, const std::uint8_t* tile, const StripHeader& header, int strip) {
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

inline Strip decode_layers(const std::uint8_t* tile, const StripHeader& header, int strip) {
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
  for (int word = 0; word < kWords; ++word) apply_outliers(tile, header, word, second);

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

/// The GPU's instructions, for `GroupedDecoding`. An address is an offset within `tile`.
template <DType T>
struct HostMachine {
  static inline thread_local const std::uint8_t* tile = nullptr;

  template <typename Value>
  static Value load(std::uint32_t address) {
    return read<Value>(tile, static_cast<int>(address));
  }
  static std::uint32_t and_or(std::uint32_t a, std::uint32_t b, std::uint32_t c) { return (a & b) | c; }
  static std::uint32_t permute(std::uint32_t a, std::uint32_t b, std::uint32_t selector) {
    const std::uint64_t bytes = a | (std::uint64_t{b} << 32U);
    std::uint32_t result = 0;
    for (int i = 0; i < 4; ++i) result |= ((bytes >> ((selector >> (4 * i)) % 8 * 8)) & 0xFFU) << (8 * i);
    return result;
  }
  static std::uint32_t both(std::uint32_t pair, int half) { return permute(pair, 0, half == 0 ? 0x1010 : 0x3232); }
  static std::uint32_t fma(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
    const auto on = [&](unsigned shift) {
      return std::uint32_t{
          to_half(std::fma(to_float(a >> shift, T), to_float(b >> shift, T), to_float(c >> shift, T)), T)};
    };
    return on(0) | (on(16) << 16U);
  }
};

/// Runs the very decoder of the GPU's kernels.
template <LevelType L, DType T, Mask M>
Strip decode_groups(const std::uint8_t* tile, GroupLayout layout, int strip) {
  using Decoding = GroupedDecoding<L, T, HostMachine<T>, M>;
  HostMachine<T>::tile = tile;
  Strip weights{};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int word = 0; word < kWords; ++word) {
      typename Decoding::Word pairs;
      Decoding(0, strip, lane, layout).decode(word, pairs);
      constexpr int kWordPlaces = sizeof pairs / sizeof(Half);
      for (int i = 0, place = word * kWordPlaces; i < kWordPlaces; ++i, ++place) {
        const int element = place % kElements;
        int column = (place / kElements * kStepSize) + element_column(lane, element);
        if constexpr (M == Mask::kTwoFour) {
          const std::uint32_t metadata = Decoding(0, strip, slot_metadata_lane(lane, place), layout).metadata(word);
          column =
              group_column(lane, place) + static_cast<int>((metadata >> slot_metadata_bit(lane, place)) % kGroupSize);
        }
        weights[element_row(lane, element)][column] = pairs[i / kElements][element / 2] >> (element % 2 * 16);
      }
    }
  }
  return weights;
}

inline Strip decode_strip(const HostMatrix& matrix, const std::uint8_t* tile, int strip) {
  const Codec codec = matrix.packing.codec;
  if (has_slots(codec)) return decode_layers(tile, header_of(tile, strip), strip);
  if (!is_grouped(codec)) return decode_words(codec, tile, header_of(tile, strip), strip);
  Strip weights{};
  for_each_codec([&]<Codec C>() {
    if constexpr (is_grouped(C)) {
      constexpr LevelType kType = level_type_of(C.values);
      const auto decode = matrix.dtype == DType::kBFloat16 ? decode_groups<kType, DType::kBFloat16, C.mask>
                                                           : decode_groups<kType, DType::kFloat16, C.mask>;
      if (codec == C) weights = decode(tile, matrix.packing.group_layout, strip);
    }
  });
  return weights;
}

inline float weight_of(const HostMatrix& matrix, int row, Half decoded) {
  const Packing& packing = matrix.packing;
  switch (packing.codec.values) {
    case ValueCode::kBits12:
      return to_float(rescale(decoded, packing.scales[row]), matrix.dtype);
    case ValueCode::kInt8:
      return dequantize(static_cast<std::int8_t>(decoded), packing.scales[row]);
    case ValueCode::kInt4:
    case ValueCode::kFp8:
    case ValueCode::kGroupedInt8:
    case ValueCode::kFp4:
      return to_float(decoded, matrix.dtype) * packing.scales[row];
    case ValueCode::kBits16:
      break;
  }
  return to_float(decoded, matrix.dtype);
}

/// The weights that the flat GEMM multiplies, row-major, with the columns in stored order.
inline std::vector<float> decode(const HostMatrix& matrix) {
  std::vector<float> weights(static_cast<std::size_t>(matrix.rows) * matrix.columns);
  const Packing& packing = matrix.packing;
  const Source shape{.rows = matrix.rows, .columns = matrix.columns};
  for (int index = 0; index < shape.strips(); ++index) {
    const std::uint8_t* tile = &matrix.tiles[std::size_t{packing.starts[index / kStrips]} * kTileAlignment];
    const Strip values = decode_strip(matrix, tile, index % kStrips);
    for (int i = 0, row = shape.first_row(index); i < kStepSize && row < matrix.rows; ++i, ++row) {
      for (int j = 0, column = shape.first_column(index); j < kTileColumns && column < matrix.columns; ++j, ++column) {
        weights[(static_cast<std::size_t>(row) * matrix.columns) + column] = weight_of(matrix, row, values[i][j]);
      }
    }
  }
  return weights;
}

/// The same, rounded to the matrix's type. -0.0 comes back as 0.0.
inline std::vector<Half> unpack(const HostMatrix& matrix) {
  std::vector<Half> weights;
  for (const float weight : decode(matrix)) weights.push_back(float_format(matrix.dtype).encode(weight));
  return weights;
}

}  // namespace halfweight::format
