// The FP8 kernel's producer: one thread of each block, which fetches the block's tiles, and half of x for both blocks.
#pragma once

#include "backend/gpu/kernels/fp8_gemm/ring.cuh"
#include "backend/gpu/runtime/tensor_map.h"

namespace halfweight::gpu::fp8 {

/// Where this block's half of x starts in a stage.
template <typename S>
__device__ u32 own_half() {
  return block_rank() * (S::kXBytes / kClusterBlocks);
}

/// Fetches a segment's items, one after the other, from packed tiles and an `Input`.
template <typename S>
class PackedItems {
 public:
  __device__ PackedItems(const Arguments& args, const Segment& segment)
      : args_(args),
        bytes_(args.weights.tile_bytes()),
        x_(args.x.levels + own_half<S>() +
           Input::offset(args.tokens, segment.first_tile_column, segment.chunk * S::kTokens)) {
    for (int group = 0; group < kBlockGroups; ++group) {
      const int tile_row = within_matrix(args.weights, tile_row_of(segment.band, group));
      tiles_[group] =
          row_at(args.weights.tiles, (tile_row * args.schedule.items_per_band) + segment.first_tile_column, bytes_);
    }
  }

  __device__ void prefetch(int items) const {
    for (const std::uint8_t* tile : tiles_) prefetch_bulk(tile, items * bytes_);
  }

  __device__ void fetch(const Ring<S>& ring) {
    arrive_expecting(ring.full(), S::kXBytes + (kBlockGroups * bytes_));
    for (int group = 0; group < kBlockGroups; ++group) {
      if (args_.schedule.chunks == 1) {
        stream_bulk(ring.tile(group), tiles_[group], bytes_, ring.full());
      } else {
        fetch_bulk(ring.tile(group), tiles_[group], bytes_, ring.full());
      }
      tiles_[group] += bytes_;
    }
    fetch_bulk_to_pair(ring.x() + own_half<S>(), x_, S::kXBytes / kClusterBlocks, ring.full());
    x_ += Input::offset(args_.tokens, 1, 0);
  }

 private:
  const Arguments& args_;
  u32 bytes_;
  const std::uint8_t* x_;
  const std::uint8_t* tiles_[kBlockGroups];
};

/// The same for a `PlainProblem`, whose segments are whole bands.
template <typename S>
class PlainItems {
 public:
  __device__ PlainItems(const Arguments& args, const Segment& segment)
      : args_(args),
        row_(tile_row_of(segment.band, 0) * format::kTileRows),
        token_((segment.chunk * S::kTokens) + (block_rank() * (S::kTokens / kClusterBlocks))) {}

  /// The weights are still being written, so only their description can be fetched early.
  __device__ void prefetch(int /*items*/) const { prefetch_map(args_.plain_weights), prefetch_map(args_.plain_x); }

  __device__ void fetch(const Ring<S>& ring) {
    arrive_expecting(ring.full(), S::kXBytes + (kBlockGroups * S::kTileRoom));
    copy_box(ring.tile(0), args_.plain_weights, {column_, row_, 0}, ring.full());
    copy_box_to_pair(ring.x() + own_half<S>(), args_.plain_x, {column_, token_, 0}, ring.full());
    column_ += kBoxColumns;
  }

 private:
  const Arguments& args_;
  int row_;
  int token_;
  int column_ = 0;
};

template <typename Items, typename S>
__device__ __forceinline__ void produce(const Arguments& args, S& shared) {
  Ring<S> ring(shared);
  const auto await_room = [&] { await_phase(ring.empty(), ring.parity() ^ 1U); };
  bool is_first = true;
  for_each_segment(args.schedule, blockIdx.x / kClusterBlocks, gridDim.x / kClusterBlocks, [&](const Segment& segment) {
    Items items(args, segment);
    if (is_first) {
      items.prefetch(min(segment.items, +S::kStages));
      prefetch_map(args.out);
      await_inputs();
      is_first = false;
    }
    await_room();
    ring.assignment() = {segment.items, segment.band, segment.chunk * S::kTokens,
                         args.schedule.partial_index(segment.chunk, segment.split, segment.band)};
#pragma unroll 1
    for (int left = segment.items; left > 0; --left, ring.advance()) await_room(), items.fetch(ring);
  });
  await_room();
  ring.assignment().items = 0;
  arrive(ring.full());
  // The block must outlive the other block's arrivals at its barriers.
#pragma unroll 1
  for (int i = 1; i < S::kStages; ++i) ring.advance(), await_room();
}

}  // namespace halfweight::gpu::fp8
