// How a grouped GEMM's work is divided among its blocks. Each block works that out on the device, from the count of
// chunks.
//
// Every chunk is multiplied by all bands of its expert, and the bands are numbered through all chunks. As many of them
// as divide evenly are dealt out whole, in rounds. Neighbouring blocks then read the same x at the same time, and every
// block gets a mix of large and small chunks. The other bands come first, and are split by stream-K, as in Osama et
// al.'s hybrid schedule. With one token, there are usually only those.
#pragma once

#include <algorithm>

#include "backend/gpu/kernels/gemm/partial_sums.h"

namespace halfweight::gpu::grouped {

/// Where an item lies, and the run of the block's items in the same band that starts with it.
struct Position {
  int band = 0;
  int column = 0;
  int run = 0;
};

/// Splits fewer bands than there are blocks, each about `band_splits` times at most.
HALFWEIGHT_SHARED inline StreamK split_bands(int bands, int items_per_band, int band_splits, int blocks) {
  return {.items_per_band = items_per_band,
          .items = bands * items_per_band,
          .splits = std::min(blocks, bands * std::min(items_per_band, band_splits))};
}

/// The items of one block, numbered from 0 in the order in which it takes them.
class Share {
 public:
  /// There is a block for each split, and this is that of `split`. A band has at most about `band_splits` splits.
  HALFWEIGHT_SHARED Share(int bands, int items_per_band, int band_splits, int blocks, int split)
      : blocks_(blocks),
        split_(split),
        split_bands_(bands % blocks),
        stream_k_(split_bands(split_bands_, items_per_band, band_splits, blocks)) {
    if (split < stream_k_.splits) {
      first_ = stream_k_.first_item(split);
      split_items_ = stream_k_.first_item(split + 1) - first_;
    }
    items_ = split_items_ + (bands / blocks * items_per_band);
  }

  [[nodiscard]] HALFWEIGHT_SHARED int items() const { return items_; }

  [[nodiscard]] HALFWEIGHT_SHARED Position position(int item) const {
    const bool is_split = item < split_items_;
    const unsigned counted = is_split ? first_ + item : item - split_items_;
    const auto band = static_cast<int>(counted / stream_k_.items_per_band);
    const auto column = static_cast<int>(counted % stream_k_.items_per_band);
    const int left = stream_k_.items_per_band - column;
    if (is_split) return {.band = band, .column = column, .run = std::min(left, split_items_ - item)};
    return {.band = split_bands_ + (band * blocks_) + split_, .column = column, .run = left};
  }

  /// For a band that this block starts: how many of the next splits send it their sums.
  [[nodiscard]] HALFWEIGHT_SHARED int senders(int band) const {
    return band < split_bands_ ? stream_k_.last_split(band) - split_ : 0;
  }

 private:
  int blocks_;
  int split_;
  int split_bands_;
  StreamK stream_k_;
  int first_ = 0;
  int split_items_ = 0;
  int items_ = 0;
};

}  // namespace halfweight::gpu::grouped
