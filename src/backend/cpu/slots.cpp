#include "backend/cpu/slots.h"

#include <utility>

#include "format/reading.h"

namespace halfweight::cpu {
namespace {

constexpr int kPanelStrips = kPanelRows / format::kStepSize;
constexpr int kTilePanels = format::kStrips / kPanelStrips;

/// Where a slot's weight goes, and where its position within its group of four is stored.
struct Address {
  /// The index in a `PanelBlock` of the group's first weight.
  std::uint16_t group = 0;
  /// The place of the slot's two bits within the strip's metadata.
  std::uint8_t metadata_byte = 0;
  std::uint8_t metadata_bit = 0;
};

constexpr Address address_of(int lane, int place) {
  const int entry = format::metadata_at(0, format::slot_word(place), format::slot_metadata_lane(lane, place));
  const int bit = format::slot_metadata_bit(lane, place);
  return {.group = static_cast<std::uint16_t>((format::group_column(lane, place) * kPanelRows) +
                                              format::slot_row(lane, place)),
          .metadata_byte = static_cast<std::uint8_t>(entry - format::kMetadataAt + (bit / 8)),
          .metadata_bit = static_cast<std::uint8_t>(bit % 8)};
}

/// The address of each slot, by its number.
constexpr auto kAddresses = [] {
  std::array<Address, format::kSlots> addresses;
  for (int i = 0; i < format::kSlots; ++i) addresses[i] = address_of(format::slot_lane(i), format::slot_place(i));
  return addresses;
}();

/// `out` is the strip's first row within a block of zeros.
void expand_strip(const std::uint8_t* tile, int strip, Half* out) {
  const std::uint8_t* metadata = tile + format::metadata_at(strip, 0, 0);
  const auto weight = [&](Address slot, unsigned byte) -> Half& {
    return out[slot.group + ((byte >> slot.metadata_bit) % format::kGroupSize * kPanelRows)];
  };
  const auto in_first = [&](Address slot) -> Half& { return weight(slot, metadata[slot.metadata_byte]); };
  const auto in_second = [&](Address slot) -> Half& {
    return weight(slot, format::complement(metadata[slot.metadata_byte]));
  };

  // A lane's addresses are those of lane 0 plus those of its own first slot, so the inner loop's are constants.
  for (int lane = 0; lane < format::kLanes; ++lane) {
    const Address origin = address_of(lane, 0);
#pragma GCC unroll 16
    for (int place = 0; place < format::kPlaces; place += 2) {
      const Address slot = address_of(0, place);
      const std::size_t positions = metadata[origin.metadata_byte + slot.metadata_byte] >> origin.metadata_bit;
      const int at = format::operand_at(strip) + format::slot_offset(0, place);
      const auto pair = format::read<std::uint32_t>(tile + format::slot_offset(lane, 0), at);
      Half* group = out + origin.group + slot.group;
      group[positions % 4 * kPanelRows] = static_cast<Half>(pair);
      group[positions / 4 % 4 * kPanelRows] = static_cast<Half>(pair >> 16U);
    }
  }
  format::for_each_move(tile, strip, [&](int holder, int home) {
    in_second(kAddresses[home]) = std::exchange(in_first(kAddresses[holder]), 0);
  });
  for (int word = 0; word < format::kWords; ++word) {
    format::for_each_outlier(tile, format::header_of(tile, strip), word, [&](const format::Outlier& outlier) {
      in_second(kAddresses[format::slot_number(outlier.lane, outlier.place)]) = outlier.bits;
    });
  }
}

}  // namespace

void expand_slots(const MatrixView& matrix, std::int64_t panel, std::int64_t first_column, PanelBlock& block) {
  const std::int64_t tiles_per_row = ceil_div<std::int64_t>(matrix.columns, format::kTileColumns);
  const std::int64_t index = (panel / kTilePanels * tiles_per_row) + (first_column / format::kTileColumns);
  const auto* tile = reinterpret_cast<const std::uint8_t*>(matrix.values + matrix.offsets[index]);
  block.fill(0);
  for (int i = 0; i < kPanelStrips; ++i) {
    expand_strip(tile, (static_cast<int>(panel % kTilePanels) * kPanelStrips) + i,
                 &block[std::size_t{format::kStepSize} * i]);
  }
}

}  // namespace halfweight::cpu
