// A grouped GEMM multiplies each chunk of a `Routing` by its expert's matrix, and reads no other expert. The experts
// are stacked in one packed matrix, in which each starts a row of tiles.
#pragma once

#include "backend/gpu/kernels/experts/routing.h"
#include "backend/gpu/kernels/gemm/flat_gemm.h"

namespace halfweight::gpu {

/// The three sizes of chunk on tensor cores. Ampere has too little shared memory for the last.
inline constexpr int kSmallChunk = 16;
inline constexpr int kMediumChunk = 64;
inline constexpr int kLargeChunk = 192;

/// Returns the size of a step's chunks. An expert with more rows is decoded again for each further chunk.
int choose_chunk_rows(const DeviceInfo& device, int tokens, int experts, int chosen);

/// The tile that multiplies chunks of this size. Small tiles of weights take longest to decode for their bytes, so they
/// get as many warpgroups as the registers allow.
constexpr FlatTile grouped_tile(KernelSet set, format::Codec codec, int chunk_rows) {
  const bool on_hopper = set == KernelSet::kHopper;
  if (chunk_rows == kSmallChunk) return {.tokens = chunk_rows, .groups = on_hopper || has_small_tiles(codec) ? 4 : 2};
  if (!on_hopper || !has_small_tiles(codec)) return {.tokens = chunk_rows, .groups = 2};
  return {.tokens = chunk_rows, .groups = chunk_rows == kMediumChunk ? 4 : 3};
}

/// Whether the GEMM can weight its results and write them as terms, which saves `launch_combine`.
constexpr bool can_write_terms(int chunk_rows) { return chunk_rows == kSmallChunk; }

/// The most splits of a band. One block collects their sums, which takes the longer the more rows a chunk has.
constexpr int most_band_splits(int chunk_rows) { return chunk_rows == kSmallChunk ? 8 : 4; }

/// The floats that `GroupedProblem::mailboxes` needs for any tile.
std::size_t grouped_mailbox_floats(const DeviceInfo& device);

struct GroupedProblem {
  RoutingShape shape;
  Routing routing;
  /// The rows of one expert's matrix, without the padding to whole tiles. It is a multiple of `kPitchMultiple`.
  int expert_rows = 0;
  /// [row][pitch], or a single row for every chunk if `shares_x`.
  const Half* x = nullptr;
  bool shares_x = false;
  /// Its bias is for the whole stack, and its output has a row for each of the routing's.
  Epilogue epilogue;
  /// If the epilogue has no output, each result goes here as its `Term` says, in fp32.
  float* terms = nullptr;
  /// From `make_mailboxes`.
  float* mailboxes = nullptr;
  /// Whether it follows a grouped GEMM with the same routing. It can then fetch weights while that one still runs.
  bool follows = false;
  /// If set, `x` is not used, and the kernel gathers each chunk's rows from these tokens. That needs `kLargeChunk`.
  const Half* ungathered = nullptr;
};

void launch_grouped(const PackedMatrix& matrix, const GroupedProblem& problem, Stream stream);
template <KernelSet, format::Codec>
void launch_grouped(const PackedMatrix& matrix, const GroupedProblem& problem, Stream stream);
void launch_portable_grouped(const PackedMatrix& matrix, const GroupedProblem& problem, Stream stream);

namespace grouped {

/// The grouped kernel's arguments, except for x. `pitch` is that of one expert's result, and `partials` are the terms.
struct Work : flat::Work {
  Routing routing;
  /// The count of chunks if the host knows it, and otherwise 0.
  int known_chunks;
  int expert_tile_rows;
  bool shares_x;
  bool follows;
  /// If set, the kernel gathers x from these `tokens`.
  const Half* ungathered;
  int x_pitch;
};

/// Fills in all but the ring, which the kernel's launch sizes.
Work work_for(const PackedMatrix& matrix, const GroupedProblem& problem);

}  // namespace grouped

}  // namespace halfweight::gpu
