// Hopper's GEMM on FP8 tensor cores, and the kernels that round its input. format/fp8_activations.h defines what they
// compute.
#pragma once

#include <array>

#include "backend/gpu/kernels/gemm/packed_matrix.h"
#include "backend/gpu/kernels/gemm/partial_sums.h"
#include "backend/gpu/kernels/norm/norm.h"

namespace halfweight::gpu {

inline bool has_fp8_gemm(const DeviceInfo& device) { return device.kernel_set == KernelSet::kHopper; }

namespace fp8 {

/// A cluster of two blocks multiplies a band, and each of its four consumer warpgroups one row of tiles.
inline constexpr int kClusterBlocks = 2;
inline constexpr int kBlockGroups = 2;
inline constexpr int kBandRows = kClusterBlocks * kBlockGroups * format::kTileRows;

/// The sizes of a chunk for which there is a kernel. Each is a multiple of `kTokenMultiple`.
inline constexpr std::array kChunkTokens{128, 160, 192, 224, 256};
inline constexpr int kTokenMultiple = 32;
/// Up to this size, the registers hold a second set of float32 sums, which the scales of groups need.
inline constexpr int kMostGroupedTokens = 192;

/// A GEMM's input as levels and scales.
///
/// The levels lie as the tensor cores read them, so that a chunk's part of an item is one contiguous copy: as [tile
/// column][token][128 bytes], swizzled. Within every 16 columns, they follow the order in which a lane finds its
/// weights in a tile: columns 0, 1, 8, 9, 2, 3, 10, 11 and so on. Columns past the last are zeros.
struct Input {
  std::uint8_t* levels = nullptr;
  /// A bfloat16 for each token, which is exact for a power of two.
  Half* scales = nullptr;

  /// Where the 128 bytes of a token and a tile column start.
  HALFWEIGHT_SHARED static constexpr std::size_t offset(int tokens, int tile_column, int token) {
    return ((static_cast<std::size_t>(tile_column) * round_up(tokens, 8)) + token) * format::kTileColumns;
  }
  /// The sizes of the two arrays. The last chunk is read whole, and its surplus tokens are ignored.
  static constexpr std::size_t level_count(int tokens, int columns) {
    return offset(tokens, ceil_div(columns, format::kTileColumns), kChunkTokens.back());
  }
  static constexpr std::size_t scale_count(int tokens) { return tokens + kChunkTokens.back(); }
};

/// Rounds x, which is [token][pitch].
void launch_quantize(const Half* x, int tokens, int columns, DType dtype, const Input& out, Stream stream);
/// A norm whose output is rounded on its way. Nothing is written to `args.out`.
void launch_norm(const NormArguments& args, int tokens, const Input& out, Stream stream);

/// A matrix in the tiles of format/grouped_tile.h: of FP8 levels with at most one record, or of dense int4.
struct Weights {
  const std::uint8_t* tiles = nullptr;
  /// Padded to whole tiles.
  const float* row_scales = nullptr;
  int rows = 0;
  int columns = 0;
  /// The type of the records, and of an epilogue's output.
  DType dtype = DType::kBFloat16;
  format::LevelType type = format::LevelType::kFp8;
  format::GroupLayout layout;
  /// An FP8 weight is its level times this, times its row's scale, times its record's scale if there are records.
  float unit = 1;
  /// The kernel decodes an int4 weight, multiplies it by its row's factor here, and rounds that to an FP8 level.
  const float* level_factors = nullptr;

  [[nodiscard]] HALFWEIGHT_SHARED int tile_bytes() const { return format::grouped_tile_bytes(type, layout); }
  /// Whether each tile has scales of its own for the sums.
  [[nodiscard]] HALFWEIGHT_SHARED bool has_group_scales() const {
    return type == format::LevelType::kFp8 && layout.fields != format::GroupFields::kNone;
  }
};

/// Whether each split is a whole band. Only then can the kernel apply an epilogue.
HALFWEIGHT_SHARED constexpr bool has_whole_bands(const StreamK& schedule) {
  return schedule.splits * schedule.items_per_band == schedule.items;
}

/// Chooses the chunks and splits that should take the least time. The addresses in `weights` do not matter,
/// and `tokens` only as rounded up to `kTokenMultiple`.
StreamK schedule(const DeviceInfo& device, const Weights& weights, int tokens, bool has_epilogue);

/// The items that a cluster multiplies in one go: consecutive ones of one band, for one chunk.
struct Segment {
  int chunk = 0;
  int split = 0;
  int band = 0;
  int first_tile_column = 0;
  int items = 0;
};

/// Calls `visit(Segment)` for all the work of one of `clusters` clusters, which take turns at the pairs of a split and
/// a chunk. A few chunks go through all splits before the next few do, so that their x stays in L2, and the clusters
/// that run at one time share much of what they read.
template <typename Visit>
HALFWEIGHT_SHARED void for_each_segment(const StreamK& schedule, int cluster, int clusters, Visit&& visit) {
  constexpr int kChunksTogether = 8;
  for (int turn = cluster; turn < schedule.splits * schedule.chunks; turn += clusters) {
    const int first_chunk = turn / (kChunksTogether * schedule.splits) * kChunksTogether;
    const int chunks = std::min(+kChunksTogether, schedule.chunks - first_chunk);
    const int within = turn - (first_chunk * schedule.splits);
    const int split = within / chunks;
    for (int item = schedule.first_item(split), end = schedule.first_item(split + 1); item < end;) {
      const int column = item % schedule.items_per_band;
      const int items = std::min(end - item, schedule.items_per_band - column);
      visit(Segment{first_chunk + (within % chunks), split, item / schedule.items_per_band, column, items});
      item += items;
    }
  }
}

struct Problem {
  Weights weights;
  Input x;
  int tokens = 0;
  StreamK schedule;
  /// If it has an output, the schedule must have whole bands.
  Epilogue epilogue;
  /// Otherwise the sums go here in bfloat16: as [token][pitch] if the bands are whole, and else as `StreamK` lays them.
  Half* sums = nullptr;
  /// Whether the SMs that finish first are left to other streams. Otherwise the next kernel's blocks wait on them.
  bool yields_idle_sms = false;
};

/// What the next kernel reads of a GEMM without an epilogue.
inline PartialSums sums_of(const Problem& problem) {
  return {.data = reinterpret_cast<const float*>(problem.sums),
          .bias = problem.epilogue.bias,
          .schedule = has_whole_bands(problem.schedule) ? StreamK{.sum_type = DType::kBFloat16} : problem.schedule,
          .pitch = pitch_of(problem.weights.rows)};
}

void launch_gemm(const Problem& problem, Stream stream);

/// The same pipeline also multiplies plain bfloat16 operands, which gives an expanded matrix the fused epilogue that
/// the vendor's library lacks. The sums are rounded to bfloat16 before the epilogue.
struct PlainProblem {
  /// Both are [row][pitch].
  const Half* weights = nullptr;
  const Half* x = nullptr;
  /// A multiple of `kPitchMultiple`.
  int rows = 0;
  int columns = 0;
  int tokens = 0;
  /// Its output is [token][out_pitch].
  Epilogue epilogue;
  int out_pitch = 0;
};

/// It has whole bands.
StreamK schedule(const DeviceInfo& device, const PlainProblem& problem);
void launch_gemm(const PlainProblem& problem, Stream stream);

}  // namespace fp8
}  // namespace halfweight::gpu
