#include "backend/gpu/linear/flat_gemm.h"

#include <algorithm>
#include <array>

#include "backend/gpu/linear/flat_gemm.cuh"

namespace halfweight::gpu {
namespace {

// Leaves an SM's other shared memory to decode attention.
constexpr int kNarrowRingBytes = 144 * 1024;
constexpr int kShortRun = 8;

/// The compiled tiles, by rising tokens. A block's accumulators take at most half of the SM's registers.
constexpr std::array<FlatTile, 15> kTiles{{{1, 4},
                                           {2, 4},
                                           {4, 4},
                                           {8, 4},
                                           {16, 4},
                                           {32, 4},
                                           {32, 2},
                                           {64, 4},
                                           {64, 2},
                                           {96, 4},
                                           {96, 2},
                                           {128, 4},
                                           {128, 2},
                                           {192, 2},
                                           {256, 2}}};

template <typename K>
void launch_as(flat::Arguments args, cudaStream_t stream) {
  const int stage_bytes = K::kXBytes + (K::kGroups * args.slot_bytes);
  constexpr int kSlack = kSwizzleGroupBytes + format::kTileOverread;
  const int available = device_info().shared_bytes - kSlack - flat::kBarriersBytes;
  const int wanted = K::kTokens <= 16 ? std::max(3, kNarrowRingBytes / stage_bytes) : flat::kMaxStages;
  args.stages = std::min({wanted, available / stage_bytes, flat::kMaxStages});
  // Over half an SM's: where two blocks fit, dependent launch gives some SMs two of one grid and others none.
  const std::size_t shared_bytes =
      std::max((args.stages * stage_bytes) + kSlack, (device_info().shared_bytes / 2) + 1024);
  launch<flat::multiply<K>>({.blocks = args.split.blocks, .threads = K::kThreads, .shared_bytes = shared_bytes}, stream,
                            args);
}

template <format::Codec C, DType T, std::size_t Index = 0>
void launch_tile(const flat::Arguments& args, cudaStream_t stream) {
  if constexpr (Index + 1 < kTiles.size()) {
    const FlatTile tile{.tokens = args.split.chunk_tokens, .groups = args.split.band_rows / format::kTileRows};
    if (tile != kTiles[Index]) return launch_tile<C, T, Index + 1>(args, stream);
  }
  launch_as<flat::Config<C, T, kTiles[Index]>>(args, stream);
}

}  // namespace

FlatTile choose_tile(const PackedMatrix& matrix, int tokens, int least_tokens) {
  const int chunk = std::max(least_tokens, ceil_div(tokens, ceil_div(tokens, kTiles.back().tokens)));
  FlatTile tile = *std::ranges::lower_bound(kTiles, chunk, {}, &FlatTile::tokens);
  if (tile.tokens < 32 || tile.groups == 2) return tile;
  // A lower band halves the partial sums, which weigh more the fewer items a block has. But it
  // leaves half the warps to decode bitmaps.
  const int items_per_block = split_flat(matrix, tokens, tile).items / device_info().multiprocessors;
  if (!is_bitmap(matrix.codec) || items_per_block < kShortRun) tile.groups = 2;
  return tile;
}

StreamK split_flat(const PackedMatrix& matrix, int tokens, FlatTile tile) {
  StreamK split{.band_rows = tile.groups * format::kTileRows, .chunk_tokens = tile.tokens};
  split.chunks = ceil_div(tokens, split.chunk_tokens);
  split.items_per_panel = matrix.view().tiles_per_row;
  split.items = ceil_div(matrix.rows, split.band_rows) * split.chunks * split.items_per_panel;
  split.blocks = std::min(split.items, device_info().multiprocessors);
  // Runs that end with their panels write fewer partial sums, which can be worth a few idle SMs.
  const int run = ceil_div(split.items, split.blocks);
  const bool aligned = split.items_per_panel % run == 0 || run % split.items_per_panel == 0;
  if (tile.tokens >= 32 && aligned && split.items % run == 0) split.blocks = split.items / run;
  return split;
}

void launch_flat(const PackedMatrix& matrix, const Half* x, int tokens, const StreamK& split, float* partials,
                 cudaStream_t stream) {
  const flat::Arguments args{
      .x = map_boxes(x, {matrix.columns, tokens}, pitch_of(matrix.columns), flat::box_rows(split.chunk_tokens)),
      .matrix = matrix.view(),
      .split = split,
      .partials = partials,
      .tokens = tokens,
      .slot_bytes = round_up(matrix.largest_tile, 128)};
  with_codec(matrix, [&]<format::Codec C, DType T>() { launch_tile<C, T>(args, stream); });
}

}  // namespace halfweight::gpu
