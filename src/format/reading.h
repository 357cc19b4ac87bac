// Reads a tile's outliers and moves on the host.
#pragma once

#include <cstdint>
#include <cstring>

#include "format/three_layer.h"

namespace halfweight::format {

template <typename T>
T read(const std::uint8_t* tile, int offset) {
  T value;
  std::memcpy(&value, tile + offset, sizeof value);
  return value;
}

inline StripHeader header_of(const std::uint8_t* tile, int strip) {
  return read<StripHeader>(tile, strip * int{sizeof(StripHeader)});
}

template <typename Visit>
void for_each_outlier(const std::uint8_t* tile, const StripHeader& header, int word, const Visit& visit) {
  const auto offset = [&](int entry) { return static_cast<int>(header.outliers[entry] & ~kHasZeros); };
  for (int at = offset(word); at < offset(word + 1); at += sizeof(Outlier)) {
    visit(read<Outlier>(tile, at));
  }
}

/// Calls `visit(holder, home)` with the slot numbers of each move that is no dummy.
template <typename Visit>
void for_each_move(const std::uint8_t* tile, int strip, const Visit& visit) {
  const StripHeader header = header_of(tile, strip);
  const auto start = read<MoveStart>(tile, kMoveStartsAt + (strip * int{sizeof(MoveStart)}));
  int holder = start.holder;
  int home = start.home;
  for (int at = header.origin; at < header.outliers[0]; at += sizeof(MoveRun)) {
    const auto run = read<MoveRun>(tile, at);
#pragma GCC unroll 8
    for (int i = 0; i < kRunMoves; ++i) {
      const auto holder_distance = static_cast<int>((run.holders >> (4 * i)) & 0xFU);
      const auto home_distance = static_cast<int>((run.homes >> (4 * i)) & 0xFU);
      holder += holder_distance;
      home += home_distance;
      if (holder_distance != 0 && home_distance != 0) visit(holder, home);
    }
  }
}

}  // namespace halfweight::format
