// The result of a GEMM, as float32 or bfloat16 partial sums. The kernel that consumes it adds them in a fixed order, so
// the reduction is deterministic and takes no launch of its own.
#pragma once

#include "backend/gpu/runtime/cuda.h"
#include "base/half.h"
#include "model/activation.h"

namespace halfweight::gpu {

/// The stream-K schedule of a flat GEMM. A band is the rows of the matrix that a block multiplies at once, and an item
/// is one column of a band's tiles. The items, band after band, are cut into equal splits, and the tokens into chunks.
/// A block takes one split for one chunk, and writes a [token][row] partial sum for each band that it touches. A
/// split's chunks read the same tiles at the same time, so all but the first find them in L2.
struct StreamK {
  int band_rows = 0;
  int chunk_tokens = 0;
  int chunks = 0;
  int items_per_band = 0;
  int items = 0;
  int splits = 0;
  /// `kAuto` for float32 sums, or `kBFloat16`. Either kind has the same indices. A reader must handle both.
  DType sum_type = DType::kAuto;
  /// Whether it is for the kernel of wide_gemm.h, where a cluster takes the place of a block.
  bool is_wide = false;

  bool operator==(const StreamK&) const = default;

  [[nodiscard]] int bands() const { return items / items_per_band; }
  [[nodiscard]] HALFWEIGHT_SHARED int first_item(int split) const {
    return static_cast<int>(static_cast<unsigned>(split) * items / splits);
  }
  [[nodiscard]] HALFWEIGHT_SHARED int split_of(int item) const {
    return static_cast<int>(((static_cast<unsigned>(item + 1) * splits) - 1) / items);
  }
  [[nodiscard]] HALFWEIGHT_SHARED int first_split(int band) const { return split_of(band * items_per_band); }
  [[nodiscard]] HALFWEIGHT_SHARED int last_split(int band) const { return split_of(((band + 1) * items_per_band) - 1); }
  [[nodiscard]] HALFWEIGHT_SHARED int partial_index(int chunk, int split, int band) const {
    return ((split + band) * chunks) + chunk;
  }
  [[nodiscard]] HALFWEIGHT_SHARED int partial_floats() const { return band_rows * chunk_tokens; }
  /// The distance from one partial sum of an output to the next.
  [[nodiscard]] HALFWEIGHT_SHARED int term_stride() const { return chunks * partial_floats(); }
  [[nodiscard]] std::size_t floats() const { return static_cast<std::size_t>(splits + bands()) * term_stride(); }
  /// A fused epilogue has a mailbox for each block, as large as its accumulators, which hold eight tokens or more.
  [[nodiscard]] std::size_t mailbox_floats() const {
    return static_cast<std::size_t>(splits) * chunks * band_rows * round_up(chunk_tokens, 8);
  }
};

/// The matrix of a SwiGLU alternates between this many rows of the gate and as many of the up projection, so that a
/// thread of the flat kernel holds both factors of an output.
inline constexpr int kGatedRows = 8;
HALFWEIGHT_SHARED constexpr int gate_row(int output) { return output + (output / kGatedRows * kGatedRows); }

/// What follows a GEMM: out = activation(sums + bias), in the matrix's 16-bit type, as [token][pitch].
struct Epilogue {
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

struct PartialSums {
  const float* data = nullptr;
  /// One for each row, padded to the pitch; or null.
  const float* bias = nullptr;
  /// If it has no splits, `data` is a plain [token][pitch] array.
  StreamK schedule;
  int pitch = 0;
  /// Within the persistent kernel, a partial sum has arrived once this is its lowest bit.
  std::uint32_t tag = 0;

  [[nodiscard]] HALFWEIGHT_SHARED Terms terms(int token, int row) const {
    if (schedule.splits == 0) return {.first = row_at(data, token, pitch) + row, .count = 1};
    const int band = row / schedule.band_rows;
    const int first = schedule.first_split(band);
    const int within = (token % schedule.chunk_tokens * schedule.band_rows) + (row % schedule.band_rows);
    return {.first = row_at(data, schedule.partial_index(token / schedule.chunk_tokens, first, band),
                            schedule.partial_floats()) +
                     within,
            .count = schedule.last_split(band) - first + 1};
  }
};

}  // namespace halfweight::gpu
