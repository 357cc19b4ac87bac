// How many pages of the KV cache a text needs, when layers with a sliding window keep only its end.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/backend.h"
#include "backend/cache_groups.h"
#include "base/portable.h"

namespace halfweight {

/// The default is that of a model without windows: one page for each `kPageTokens` tokens.
struct CachePolicy {
  /// These three are those of `CacheGroups`.
  int full = 1;
  int windowed = 0;
  int window = 0;
  /// The most tokens that a step adds to a text.
  int step_tokens = 0;
  /// A multiple of `kPageTokens`.
  int alignment = kWindowAlignment;

  static CachePolicy of(const CacheGroups& groups, int step_tokens) {
    return {.full = groups.full, .windowed = groups.windowed, .window = groups.window, .step_tokens = step_tokens};
  }

  [[nodiscard]] int groups() const { return full + windowed; }

  /// The first page that a windowed group needs, to compute a text from `position` on.
  [[nodiscard]] int first_kept(int position) const {
    return windowed == 0 ? 0 : std::max(0, position + 1 - window) / alignment * (alignment / kPageTokens);
  }
  /// How many pages from `first_kept` on are enough for any step.
  [[nodiscard]] std::int64_t window_pages() const {
    return ceil_div<std::int64_t>(std::int64_t{window} + alignment + step_tokens - 2, kPageTokens);
  }

  /// The most pages that a text of this length holds at once.
  [[nodiscard]] std::int64_t pages_for(std::int64_t tokens) const {
    const auto pages = ceil_div<std::int64_t>(tokens, kPageTokens);
    return (full * pages) + (windowed * std::min(pages, window_pages()));
  }
  /// The length of the longest text that fits in `pages`, up to `limit`.
  [[nodiscard]] int longest_text(std::int64_t pages, int limit) const {
    if (pages_for(limit) <= pages) return limit;
    const bool slides = pages > groups() * window_pages();
    return static_cast<int>((slides ? (pages - (windowed * window_pages())) / full : pages / groups()) * kPageTokens);
  }
};

}  // namespace halfweight
