// The warps of the wide kernel that fill its rings.
#pragma once

#include "backend/gpu/kernels/common/ptx/box_store.cuh"
#include "backend/gpu/kernels/gemm/decoder.cuh"
#include "backend/gpu/kernels/gemm/wide_ring.cuh"
#include "backend/gpu/runtime/tensor_map.h"

namespace halfweight::gpu::wide {

/// Follows the boxes that the consumers release, and writes out those in which they have left results.
class ResultWriter {
 public:
  __device__ ResultWriter(const Arguments& args, Items items)
      : args_(args), items_(items), band_(items.first / args.schedule.items_per_band) {}

  /// Starts to write the box of the split's next word if it has results, and returns whether it has.
  __device__ bool write(u32 box) {
    const int group = kGroups - words_left_--;
    if (group < 0) return false;
    const StreamK& schedule = args_.schedule;
    const int band = band_;
    const int first = band * schedule.items_per_band;
    if (words_left_ == 0) ++band_, words_left_ = words_from(first + schedule.items_per_band);
    if (!stages_results(args_, first >= items_.first)) return false;
    const int row = ((own_rank() * kGroups) + group) * format::kTileRows;
    int3 corner{(band * kBandRows) + row, first_token(args_), 0};
    if (args_.epilogue.out == nullptr) {
      corner = {row, 0, schedule.partial_index(own_chunk(), own_split(), band)};
    } else if (inputs_of(args_.epilogue.activation) == 2) {
      if (group == 0) return false;
      corner.x = (corner.x - format::kTileRows) / 2;
    }
    store_box(args_.results, corner, box);
    return true;
  }

 private:
  static_assert(kGroups == format::kWords);

  /// The words from an item of `band_` to the end of its segment.
  __device__ int words_from(int item) const {
    return format::kWords * (min((band_ + 1) * args_.schedule.items_per_band, items_.last) - item);
  }

  const Arguments& args_;
  Items items_;
  int band_;
  int words_left_ = words_from(items_.first);
};

/// Fills the ring of boxes, and empties it of results. Both blocks arrive at `written` once a box's results have left,
/// since each writes into the other's boxes. It returns once the other block has released the last box too, after
/// which that block leaves this one alone.
__device__ inline void fetch_x(const Arguments& args, Ring boxes, Items items, u32 written) {
  if (!elect_one()) return;
  prefetch_map(args.x);
  if (stages_results(args, true)) prefetch_map(args.results);
  const int token = first_token(args) + (own_rank() * args.schedule.chunk_tokens / kWideBlocks);
  const int band_words = format::kWords * args.schedule.items_per_band;
  const int words = format::kWords * items.count();
  int word = format::kWords * items.first % band_words;
  ResultWriter results(args, items);
  u32 parity = 0;
  await_inputs();
#pragma unroll 1
  for (int i = 0; i < words + args.boxes.count; ++i, boxes.advance()) {
    boxes.await_empty();
    const bool has_results = i >= args.boxes.count && results.write(boxes.data());
    if (i >= words) continue;
    if (has_results) {
      await_box_reads();
      arrive(written), arrive_in(1 - own_rank(), written);
      await_phase(written, parity);
      parity ^= 1U;
    }
    const int bytes = args.schedule.chunk_tokens * kSwizzleBytes;
    arrive_expecting(boxes.full(), bytes);
    copy_box_to_pair(boxes.data() + (own_rank() * bytes / kWideBlocks), args.x, {word * kBoxColumns, token, 0},
                     boxes.full());
    if (++word == band_words) word = 0;
  }
  await_box_reads();
}

/// Whether warps of their own, the *scanners*, find a bitmap's pivots. That is a chain of shuffles, each of which waits
/// behind the tensor cores' reads of shared memory, and a consumer has no time for it.
template <typename D>
inline constexpr bool kHasScanners = is_bitmap(D::kCodec);

/// In its part of a stage, a tile lies after the pivots of its strips' lanes.
template <typename D>
inline constexpr int kPivotBytes = kHasScanners<D> ? kTileThreads * sizeof(uint2) : 0;

__device__ inline uint2& pivots_in(u32 part, int strip) {
  return shared_at<uint2>(part + (((strip * kWarpSize) + lane_index()) * sizeof(uint2)));
}

/// The lanes look up a round of items at once, a tile each, and then take turns to request them.
template <typename D>
__device__ void fetch_tiles(const Arguments& args, Ring tiles, Items items) {
  constexpr int kRound = kWarpSize / kGroups;
  const int columns = args.schedule.items_per_band;
  const int group = lane_index() % kGroups;
#pragma unroll 1
  for (int first = items.first; first < items.last; first += kRound) {
    const int item = min(first + (lane_index() / kGroups), items.last - 1);
    const int tile = (own_tile_row(args, item / columns, group) * columns) + (item % columns);
    const u32 start = args.matrix.starts[tile];
    const u32 bytes = (args.matrix.starts[tile + 1] - start) * format::kTileAlignment;
#pragma unroll 1
    for (int turn = 0; turn < min(kRound, items.last - first); ++turn, tiles.advance()) {
      tiles.await_empty();
      if (lane_index() / kGroups == turn) {
        const u32 barrier = kHasScanners<D> ? tiles.landed() : tiles.full();
        arrive_expecting(barrier, bytes);
        stream_bulk(tiles.part(group) + kPivotBytes<D>, args.matrix.tile(start), bytes, barrier);
      }
      sync_warp();
    }
  }
}

/// Finds the pivots of a tile's four strips at once, and stores them in the order of its masks. Each lane stands for
/// four consecutive lanes of a strip, which takes a sixth of the shuffles that a scan for each strip would.
template <typename Decoder>
__device__ __forceinline__ void scan_tile(u32 tile, u32 pivots) {
  constexpr int kShare = format::kStrips;
  constexpr int kStripLanes = kWarpSize / kShare;
  const int lane = lane_index();
  // Half of the lanes take their second 16 bytes first, or they would meet the others in the banks.
  const bool swaps = (lane & 4) != 0;
  const u32 first = (lane * kShare * sizeof(uint2)) + (swaps ? sizeof(uint4) : 0);
  const u32 second = first ^ sizeof(uint4);
  uint4 low = shared_at<uint4>(tile + format::kMasksAt + first);
  uint4 high = shared_at<uint4>(tile + format::kMasksAt + second);
  const auto restore_order = [&] {
    const uint4 was_low = low;
    if (swaps) low = high, high = was_low;
  };
  // Turns a word's masks into its pivots.
  const auto scan = [&](u32& a, u32& b, u32& c, u32& d) {
    const u32 to_a = Decoder::pivot_distances(a, 0);
    const u32 to_b = to_a + Decoder::pivot_distances(b, a);
    const u32 to_c = to_b + Decoder::pivot_distances(c, b);
    const u32 to_d = to_c + Decoder::pivot_distances(d, c);
    // Only the strip's last total can overflow its bytes, and the subtraction undoes that.
    const u32 own = to_d + Decoder::pivot_distances(0, d);
    u32 total = own;
#pragma unroll
    for (int distance = 1; distance < kStripLanes; distance *= 2) {
      const u32 below = from_below(total, distance);
      if (lane % kStripLanes >= distance) total += below;
    }
    const u32 before = total - own;
    a = before + to_a, b = before + to_b, c = before + to_c, d = before + to_d;
  };
  restore_order();
  scan(low.x, low.z, high.x, high.z);
  scan(low.y, low.w, high.y, high.w);
  restore_order();
  shared_at<uint4>(pivots + first) = low;
  shared_at<uint4>(pivots + second) = high;
}

/// Finds the pivots of one warpgroup's tiles.
template <typename D>
__device__ void scan_tiles(Ring tiles, Items items, int group) {
#pragma unroll 1
  for (int left = items.count(); left > 0; --left, tiles.advance()) {
    tiles.await_landed();
    scan_tile<typename D::Decoder>(tiles.part(group) + kPivotBytes<D>, tiles.part(group));
    sync_warp();
    if (lane_index() == 0) arrive(tiles.full());
  }
}

}  // namespace halfweight::gpu::wide
