// The result of a matrix product, as fp32 partial sums. The kernel that consumes it adds them in a fixed order, so the
// reduction is deterministic and takes no launch of its own.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/half.h"
#include "base/portable.h"
#include "model/plan.h"

namespace halfweight::gpu {

/// Rows of activations and of plain products are padded to a multiple of this many values.
inline constexpr int kPitchMultiple = 8;
HALFWEIGHT_SHARED constexpr int pitch_of(int columns) { return round_up(columns, kPitchMultiple); }

template <typename T>
HALFWEIGHT_SHARED constexpr T* row_at(T* matrix, std::int64_t row, int pitch) {
  return matrix + (row * pitch);
}

/// How the flat kernel divides a product. A panel is a band of matrix rows times a chunk of tokens, and an item is one
/// column of tiles of a panel. Each block takes an equal run of items, and writes a partial sum, [token][row], for each
/// panel that it touches, into slot `block + panel`.
struct StreamK {
  int band_rows = 0;
  int chunk_tokens = 0;
  int chunks = 0;
  int items_per_panel = 0;
  int items = 0;
  int blocks = 0;

  [[nodiscard]] HALFWEIGHT_SHARED int first_item(int block) const {
    return static_cast<int>(static_cast<unsigned>(block) * items / blocks);
  }
  [[nodiscard]] HALFWEIGHT_SHARED int block_of(int item) const {
    return static_cast<int>(((static_cast<unsigned>(item + 1) * blocks) - 1) / items);
  }
  [[nodiscard]] HALFWEIGHT_SHARED int slot_floats() const { return band_rows * chunk_tokens; }
  [[nodiscard]] std::size_t floats() const {
    return static_cast<std::size_t>(blocks + (items / items_per_panel)) * slot_floats();
  }
};

/// out = activation(product + bias), in the matrix's 16-bit type, as [token][pitch].
struct Finish {
  /// One for each row, padded to the pitch; or null.
  const float* bias = nullptr;
  Activation activation = Activation::kNone;
  Half* out = nullptr;
};

/// Where the partial sums of one output lie. Those of the next rows follow each, up to a multiple of `kPitchMultiple`.
struct Terms {
  const float* first = nullptr;
  int count = 0;
};

struct Product {
  const float* data = nullptr;
  /// One for each row, padded to the pitch; or null.
  const float* bias = nullptr;
  /// With no blocks, the product is a plain [token][pitch] array.
  StreamK split;
  int pitch = 0;

  [[nodiscard]] HALFWEIGHT_SHARED Terms terms(int token, int row) const {
    if (split.blocks == 0) return {.first = row_at(data, token, pitch) + row, .count = 1};
    const int panel = (row / split.band_rows * split.chunks) + (token / split.chunk_tokens);
    const int first = split.block_of(panel * split.items_per_panel);
    const int last = split.block_of(((panel + 1) * split.items_per_panel) - 1);
    const int within = (token % split.chunk_tokens * split.band_rows) + (row % split.band_rows);
    return {.first = row_at(data, first + panel, split.slot_floats()) + within, .count = last - first + 1};
  }
};

}  // namespace halfweight::gpu
