// Encodes a strip of a three-layer or 2:4 tile (format/three_layer.h), on the host or the device.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "format/group.h"
#include "format/strip.h"

namespace halfweight::format::encoding {

/// A set of a strip's slots. `take` removes and returns them in the order of their numbers.
class SlotSet {
 public:
  /// Adds those of a group's two slots whose bits are set in `which`.
  HALFWEIGHT_SHARED void add(int lane, int pair, unsigned which) {
    lanes_[lane] |= ((which & 1U) | ((which & 2U) << 15U)) << pair;
  }
  [[nodiscard]] HALFWEIGHT_SHARED bool contains(int lane, int place) const {
    return ((lanes_[lane] >> slot_number(0, place)) & 1U) != 0;
  }
  /// Call it after the last `add`.
  HALFWEIGHT_SHARED bool has_more() {
    while (lane_ < kLanes && lanes_[lane_] == 0) ++lane_;
    return lane_ < kLanes;
  }
  /// Call it after `has_more` has returned true.
  HALFWEIGHT_SHARED int take() {
    const int number = (lane_ * kPlaces) + lowest_bit(lanes_[lane_]);
    lanes_[lane_] &= lanes_[lane_] - 1;
    return number;
  }

 private:
  std::array<std::uint32_t, kLanes> lanes_{};
  int lane_ = 0;
};

/// A group's metadata, and which of its slots are holders or homes: bit 0 for the first slot, bit 1 for the second.
struct Arrangement {
  unsigned metadata = 0;
  unsigned holders = 0;
  unsigned homes = 0;
};

/// Arranges the groups of a strip in the order of their slots. A group with one or three non-zeros has one holder or
/// home, and can often put it in either slot. Taking turns spreads them evenly, so that few gaps need a dummy.
class Arranger {
 public:
  HALFWEIGHT_SHARED Arrangement operator()(const Group& group) {
    constexpr unsigned kLowHalf = 0b0100;
    constexpr unsigned kBoth = 0b11;
    const unsigned mask = group.mask();
    switch (group.nonzeros()) {
      case 0:
        return {.metadata = kLowHalf, .holders = kBoth};
      case 1: {
        const unsigned metadata = with_neighbour(lowest_bit(mask), holder_);
        return {.metadata = metadata, .holders = holder_};
      }
      case 2:
        return {.metadata = metadata_of_lowest(mask)};
      case 3: {
        const unsigned metadata = complement(with_neighbour(lowest_bit(~mask), home_)) & 0xFU;
        return {.metadata = metadata, .homes = home_};
      }
      default:
        return {.metadata = kLowHalf, .homes = kBoth};
    }
  }

 private:
  static constexpr unsigned kFirst = 0b01;
  static constexpr unsigned kSecond = 0b10;

  HALFWEIGHT_SHARED static unsigned nibble(int first, int second) { return first + (second * 4); }

  /// Pairs a position with a neighbour. `slot` is the last neighbour's, and becomes this one's.
  HALFWEIGHT_SHARED static unsigned with_neighbour(int position, unsigned& slot) {
    const bool after = position == 0 || (position < kGroupSize - 1 && slot == kFirst);
    slot = after ? +kSecond : +kFirst;
    return after ? nibble(position, position + 1) : nibble(position - 1, position);
  }

  unsigned holder_ = kFirst;
  unsigned home_ = kFirst;
};

/// Sorts a strip's weights into the three layers: call `arrange`, then `move`. What then remains in `homes` are
/// the outliers.
class Layers {
 public:
  HALFWEIGHT_SHARED Layers(const Source& source, int index)
      : source_(source), first_row_(source.first_row(index)), first_column_(source.first_column(index)) {}

  /// The group of a slot.
  [[nodiscard]] HALFWEIGHT_SHARED Group group(int lane, int place) const {
    const int row = first_row_ + slot_row(lane, place);
    if (row >= source_.rows) return {};
    return {source_.weights + (static_cast<std::size_t>(row) * source_.columns),
            first_column_ + group_column(lane, place), source_.columns};
  }

  /// Calls `visit(lane, place, group, metadata)` for each group's first slot.
  template <typename Visit>
  HALFWEIGHT_SHARED void arrange(const Visit& visit) {
    Arranger arranger;
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int pair = 0; pair < kPlaces / 2; ++pair) {
        const Group weights = group(lane, 2 * pair);
        const Arrangement arrangement = arranger(weights);
        holders_.add(lane, pair, arrangement.holders);
        homes_.add(lane, pair, arrangement.homes);
        visit(lane, 2 * pair, weights, arrangement.metadata);
      }
    }
  }

  /// Pairs holders and homes in order, until either runs out: the homes that are left lie last, and open no gap.
  /// Calls `carry(holder, home)` for each move, and then `code(holder distance, home distance)` for its dummies and
  /// itself.
  template <typename Carry, typename Code>
  HALFWEIGHT_SHARED MoveStart move(const Carry& carry, const Code& code) {
    MoveStart start{};
    int last_holder = 0;
    int last_home = 0;
    for (bool first = true; homes_.has_more() && holders_.has_more(); first = false) {
      const int holder = holders_.take();
      const int home = homes_.take();
      if (first) {
        last_holder = holder - 1;
        last_home = home - 1;
        start = {.holder = static_cast<std::int16_t>(last_holder), .home = static_cast<std::int16_t>(last_home)};
      }
      carry(holder, home);
      for (; holder - last_holder > kLongestDistance; last_holder += kLongestDistance) code(+kLongestDistance, 0);
      for (; home - last_home > kLongestDistance; last_home += kLongestDistance) code(0, +kLongestDistance);
      code(holder - last_holder, home - last_home);
      last_holder = holder;
      last_home = home;
    }
    return start;
  }

  [[nodiscard]] HALFWEIGHT_SHARED SlotSet& homes() { return homes_; }

 private:
  Source source_;
  int first_row_;
  int first_column_;
  SlotSet holders_;
  SlotSet homes_;
};

HALFWEIGHT_SHARED inline StripCounts count_layers(const Source& source, int index) {
  StripCounts counts;
  Layers layers(source, index);
  layers.arrange([&](int, int, const Group& group, unsigned) { counts.outliers += group.surplus(); });
  layers.move([&](int, int) { ++counts.moves; },
              [&](int holder, int home) { counts.dummies += holder == 0 || home == 0 ? 1 : 0; });
  counts.outliers -= counts.moves;
  return counts;
}

/// `counts` has the entries of the strip's tile.
HALFWEIGHT_SHARED inline void encode_layers(const Source& source, int index, const StripCounts* counts,
                                            std::uint8_t* tile) {
  const int strip = index % kStrips;
  StripOutput out(source.codec, strip, counts, tile);
  const auto slot = [&](int lane, int place) -> std::uint16_t& {
    return out.at<std::uint16_t>(operand_at(strip) + slot_offset(lane, place));
  };
  const auto metadata_of = [&](int lane, int place) -> std::uint32_t& {
    return out.at<std::uint32_t>(metadata_at(strip, slot_word(place), slot_metadata_lane(lane, place)));
  };

  Layers layers(source, index);
  layers.arrange([&](int lane, int place, const Group& group, unsigned metadata) {
    slot(lane, place) = group[metadata % 4];
    slot(lane, place + 1) = group[metadata / 4];
    metadata_of(lane, place) |= metadata << slot_metadata_bit(lane, place);
  });

  const auto surplus = [&](int lane, int place) {
    return layers.group(lane, place)[(complement(metadata_of(lane, place)) >> slot_metadata_bit(lane, place)) % 4];
  };
  const int runs_at = out.header().outliers[0] - counts[strip].run_bytes();
  out.header().origin = runs_at;
  int coded = 0;
  out.at<MoveStart>(kMoveStartsAt + (strip * int{sizeof(MoveStart)})) = layers.move(
      [&](int holder, int home) {
        slot(slot_lane(holder), slot_place(holder)) = surplus(slot_lane(home), slot_place(home));
      },
      [&](unsigned holder, unsigned home) {
        auto& run = out.at<MoveRun>(runs_at + (coded / kRunMoves * int{sizeof(MoveRun)}));
        run.holders |= holder << (coded % kRunMoves * 4);
        run.homes |= home << (coded % kRunMoves * 4);
        ++coded;
      });

  // By place, so that the outliers which a warp scatters at once lie in different banks where they can.
  for (int place = 0; place < kPlaces; ++place) {
    for (int lane = 0; lane < kLanes && counts[strip].outliers > 0; ++lane) {
      if (layers.homes().contains(lane, place)) out.add_outlier(surplus(lane, place), lane, place);
    }
    out.end_word(slot_word(place));
  }
}

}  // namespace halfweight::format::encoding
