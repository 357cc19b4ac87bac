// With large chunks, Hopper's grouped kernel has a whole producer warpgroup. In a mixture's first GEMM, its three spare
// warps copy each item's rows of x straight from the tokens. That saves writing and reading a copy of each token for
// each of its experts, and the tokens themselves stay in L2.
//
// Each thread arrives at the stage's `full` barrier once its copies have landed. As in FlashAttention-3's paged loads,
// no proxy fence stands between that and the `wgmma`s.
#pragma once

#include "backend/gpu/kernels/experts/grouped_producer.cuh"

namespace halfweight::gpu::grouped {

inline constexpr int kGatherWarps = 3;

/// A warp takes every third step of a chunk's rows, and a lane remembers where one row of each step starts.
template <typename K>
__device__ void gather(const Job<K>& job, flat::Ring<K> ring, int warp) {
  constexpr int kSteps = K::kTokens / kWarpSize / kGatherWarps;
  constexpr int kPiece = sizeof(uint4) / sizeof(Half);
  constexpr int kWordColumns = format::kTileColumns / format::kWords;
  // The words of an item that share their barriers.
  constexpr int kWordsAtOnce = K::kOverlaps ? 1 : format::kWords;
  static_assert(kSteps * kWarpSize * kGatherWarps == K::kTokens);
  const Work& args = job.args;
  const int lane = lane_index();
  for (int item = 0; item < job.share.items();) {
    const Position position = job.share.position(item);
    const Chunk chunk = load_routed(args.routing.chunks + (static_cast<u32>(position.band) / job.expert_bands));
    u32 starts[kSteps] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int row = (((step * kGatherWarps) + warp) * kWarpSize) + lane;
      if (row >= chunk.rows) continue;
      const u32 term = load_result(&args.routing.terms[chunk.first_row + row].index);
      starts[step] = term % args.tokens * args.x_pitch;
    }
    const int end = (position.column + position.run) * format::kWords;
#pragma unroll 1
    for (int word = position.column * format::kWords; word < end; word += kWordsAtOnce) {
      const int column = (word * kWordColumns) + (lane % 8 * kPiece);
      const int first_box = K::kOverlaps ? word % format::kWords : 0;
      const u32 to =
          ring.x() + (first_box * K::kBoxBytes) + (warp * kWarpSize * kSwizzleBytes) + swizzled(lane / 8, lane % 8);
      await_phase(ring.empty(first_box), ring.parity() ^ 1U);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (((step * kGatherWarps) + warp) * kWarpSize >= chunk.rows) break;
#pragma unroll
        for (int row = 0; row < kWarpSize; row += 4) {
          const Half* const from = args.ungathered + (from_lane(starts[step], row + (lane / 8)) + column);
          // Four rows further down, the swizzle flips one more bit.
          const u32 place =
              (to ^ (row % 8 * sizeof(uint4))) + (((step * kGatherWarps * kWarpSize) + row) * kSwizzleBytes);
#pragma unroll
          for (int box = 0; box < kWordsAtOnce; ++box) {
            copy_16(place + (box * K::kBoxBytes), from + (box * kWordColumns),
                    column + (box * kWordColumns) < args.x_pitch ? sizeof(uint4) : 0);
          }
        }
      }
      arrive_after_copies(ring.full(first_box));
      if (first_box + kWordsAtOnce == format::kWords) ring.advance();
    }
    item += position.run;
  }
  commit_copies();
  await_copies<0>();
}

}  // namespace halfweight::gpu::grouped
