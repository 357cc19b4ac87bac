// How a model's layers share the pages of the KV cache.
//
// A layer with a sliding window never reads its old pages again, while the other layers do. So that those pages can be
// freed, the layers are dealt into groups, each with layers of one kind. A page holds `kPageTokens` tokens of the
// layers of one group, and a request has a page table for each group. All pages have one size and come from one pool,
// so the memory goes to whichever kind needs it. This is the design of vLLM's hybrid cache.
//
// A model without windows has one group.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "base/portable.h"
#include "model/plan.h"

namespace halfweight {

/// A windowed group keeps its tokens from a multiple of this on, so that kernels may read whole tiles of keys.
inline constexpr int kWindowAlignment = 128;

struct CacheGroups {
  struct Place {
    /// The page table that the layer uses.
    int group = 0;
    /// Which of a page's `layers` it is.
    int layer = 0;
  };

  /// The groups that keep every token come first, and the windowed ones follow.
  int full = 1;
  int windowed = 0;
  /// The longest window of the layers in windowed groups.
  int window = 0;
  /// The layers that a page has room for. The last windowed group may have fewer.
  int layers = 0;
  /// One for each block of the plan.
  std::vector<Place> places;

  [[nodiscard]] int count() const { return full + windowed; }
};

/// Without `frees_windows`, or if the layers cannot be dealt evenly enough, all of them are one full group.
inline CacheGroups cache_groups(const Plan& plan, bool frees_windows) {
  // Each group is one more page table to build and upload in every step.
  constexpr int kMostGroups = 16;
  // At most one layer in this many may be padding.
  constexpr int kLayersPerPadding = 12;

  const int layers = static_cast<int>(plan.blocks.size());
  const auto window_of = [](const Block& block) { return block.attention.window; };
  const int full = static_cast<int>(std::ranges::count(plan.blocks, 0, window_of));
  CacheGroups groups{.layers = layers};
  for (int size = layers; frees_windows && full < layers && size * kMostGroups >= layers; --size) {
    const int windowed = ceil_div(layers - full, size);
    if (full % size != 0 || (full + (windowed * size) - layers) * kLayersPerPadding > layers) continue;
    groups = {.full = full / size,
              .windowed = windowed,
              .window = window_of(std::ranges::max(plan.blocks, {}, window_of)),
              .layers = size};
    break;
  }

  int next_full = 0;
  int next_windowed = full;
  for (const Block& block : plan.blocks) {
    const int index = groups.windowed > 0 && window_of(block) > 0 ? next_windowed++ : next_full++;
    groups.places.push_back({.group = index / groups.layers, .layer = index % groups.layers});
  }
  return groups;
}

}  // namespace halfweight
