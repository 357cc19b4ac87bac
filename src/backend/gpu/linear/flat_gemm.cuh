// The flat GEMM for Hopper, and the GEMV on the same pipeline: tokens times a packed matrix.
//
// The weights are the tensor core's A operand and go from shared memory through the decoder straight into registers.
// The tokens are its N dimension, so they pad to 8, not 64. Work is divided as `StreamK` describes, one block an SM.
//
// - Warps. Each consumer warpgroup owns one tile of every item. One producer warp follows them.
// - Shared memory. A ring of stages: for each, the item's columns of x as two swizzled boxes, and a slot for each tile.
// - Barriers. A stage's `full` counts a producer lane for each tile, and the bytes; its `empty` counts consumer warps.
// - Dependent launch. Only the producer awaits the previous kernel. Consumers write nothing before x has arrived.
#pragma once

#include <type_traits>

#include "backend/gpu/linear/accumulators.cuh"
#include "backend/gpu/linear/flat_gemm.h"
#include "backend/gpu/runtime/tensor_map.h"

namespace halfweight::gpu::flat {

inline constexpr int kMaxStages = 8;
inline constexpr int kBarriersBytes = 2 * kMaxStages * kBarrierBytes;
/// The stages whose weights are requested before x exists. The first x queues behind them, so more is slower.
inline constexpr int kEarlyStages = 2;

/// A box of x has a whole group of swizzled rows.
constexpr int box_rows(int tokens) { return round_up(tokens, 8); }

template <format::Codec C, DType T, FlatTile Tile, int Mode = 0>
struct Config {
  static constexpr int kMode = Mode;
  using Sums = std::conditional_t<Tile.is_gemv(), ScalarSums<T, Tile.tokens>, TensorSums<T, Tile.tokens>>;
  static constexpr format::Codec kCodec = C;
  static constexpr int kTokens = Tile.tokens;
  static constexpr int kGroups = Tile.groups;
  static constexpr int kConsumerWarps = kGroups * format::kStrips;
  /// The accumulators need registers that only a whole producer warpgroup can give up.
  static constexpr bool kWide = kTokens * kGroups > 256;
  /// Finds the next tile's pivots beside the work on this one. It would stall a wide kernel's ring of two stages.
  static constexpr bool kLooksAhead = format::is_bitmap(C) && !kWide;
  static constexpr int kThreads = (kGroups * kWarpgroupSize) + (kWide ? kWarpgroupSize : kWarpSize);
  /// Narrow kernels leave room on the SM, so that the next kernel is already waiting there when this one ends.
  static constexpr int kRegisters = kTokens <= 16 ? 72 : 65536 / round_up(kThreads, kWarpgroupSize) / 8 * 8;
  static constexpr int kBoxBytes = box_rows(kTokens) * kSwizzleBytes;
  static constexpr int kXBytes = format::kWords * kBoxBytes;
};

struct Arguments {
  CUtensorMap x;
  TileView matrix;
  StreamK split;
  float* partials;
  int tokens;
  int stages;
  int slot_bytes;
};

/// Walks the ring.
template <typename K>
class Ring {
 public:
  __device__ Ring(const Arguments& args, u32 memory, u32 barriers)
      : x_(memory), tiles_(memory + (args.stages * K::kXBytes)), barriers_(barriers), args_(args) {}

  __device__ u32 x() const { return x_ + (stage_ * K::kXBytes); }
  __device__ u32 tile(int group) const { return tiles_ + (((stage_ * K::kGroups) + group) * args_.slot_bytes); }
  __device__ u32 full() const { return barriers_ + (stage_ * kBarrierBytes); }
  __device__ u32 empty() const { return full() + (kMaxStages * kBarrierBytes); }
  __device__ u32 parity() const { return parity_; }

  __device__ void advance(int stages = 1) {
    stage_ += stages;
    if (stage_ >= args_.stages) stage_ -= args_.stages, parity_ ^= 1U;
  }

 private:
  u32 x_;
  u32 tiles_;
  u32 barriers_;
  const Arguments& args_;
  int stage_ = 0;
  u32 parity_ = 0;
};

/// A warpgroup past the end of the matrix repeats the last row of tiles, into rows that nobody reads.
template <typename K>
__device__ int tile_row_of(const Arguments& args, int panel, int group) {
  return min((panel / args.split.chunks * K::kGroups) + group, args.matrix.tile_rows - 1);
}

/// One producer lane's part of an item: one tile, and in a leading lane the boxes of x.
template <typename K>
struct Fetch {
  u32 start = 0;
  u32 end = 0;
  int column = 0;
  int token = 0;

  __device__ Fetch(const Arguments& args, int item, int last, int group) {
    const int panel = item / args.split.items_per_panel;
    const int tile_column = item % args.split.items_per_panel;
    const int tile_row = tile_row_of<K>(args, panel, group);
    column = tile_column * format::kTileColumns;
    token = panel % args.split.chunks * K::kTokens;
    if (item >= last) return;
    const u32* starts = args.matrix.starts + (tile_row * args.matrix.tiles_per_row) + tile_column;
    start = starts[0];
    end = starts[1];
  }

  __device__ void weights(const Arguments& args, const Ring<K>& ring, int group) const {
    const u32 bytes = (end - start) * format::kTileAlignment;
    arrive_expecting(ring.full(), bytes + (group == 0 ? K::kXBytes : 0));
    stream_bulk(ring.tile(group), args.matrix.tiles + (u64{start} * format::kTileAlignment), bytes, ring.full());
  }

  __device__ void inputs(const Arguments& args, const Ring<K>& ring) const {
#pragma unroll
    for (int word = 0; word < format::kWords; ++word) {
      copy_box(ring.x() + (word * K::kBoxBytes), args.x, {column + (word * kBoxColumns), token, 0}, ring.full());
    }
  }
};

/// The lanes look up several items at once, one round ahead, and then take turns to issue them.
template <typename K>
__device__ void produce(const Arguments& args, Ring<K> ring, int first, int last) {
  constexpr int kRound = kWarpSize / K::kGroups;
  const int group = lane_index() % K::kGroups;
  const int turn = lane_index() / K::kGroups;
  const int early = min(kEarlyStages, last - first);
  if (lane_index() == 0) prefetch_map(args.x);

  const Fetch<K> opening(args, first + turn, last, group);
  Fetch<K> next(args, first + early + turn, last, group);
  Ring<K> own = ring;
  own.advance(turn);
  if (turn < early) opening.weights(args, own, group);
  __syncwarp();
  await_inputs();
  if (turn < early && group == 0) opening.inputs(args, own);
  __syncwarp();
  ring.advance(early);

  for (int round = first + early; round < last; round += kRound) {
    const Fetch<K> fetch = next;
    next = Fetch<K>(args, round + kRound + turn, last, group);
#pragma unroll 1
    for (int i = 0; i < min(kRound, last - round); ++i) {
      await_phase(ring.empty(), ring.parity() ^ 1U);
      if (turn == i) {
        if (group == 0) fetch.inputs(args, ring);
        fetch.weights(args, ring, group);
      }
      __syncwarp();
      ring.advance();
    }
  }
}

template <typename K>
__device__ __forceinline__ void consume(const Arguments& args, Ring<K> ring, int first, int last, int warp) {
  using Decoder = StripDecoder<K::kCodec>;
  constexpr int kBandRows = K::kGroups * format::kTileRows;
  const int lane = lane_index();
  const int group = warp / format::kStrips;
  const int strip = warp % format::kStrips;
  const int row = (strip * format::kStepSize) + (lane / 4);
  int panel = first / args.split.items_per_panel;
  const auto await_tile = [&] {
    await_phase(ring.full(), ring.parity());
    return Decoder(ring.tile(group), strip, lane);
  };
  Decoder decoder = await_tile();

  for (int item = first; item < last; ++panel) {
    float scales[2] = {1, 1};
    if constexpr (format::is_12_bit(K::kCodec)) {
      const float* tile_scales = args.matrix.scales + (tile_row_of<K>(args, panel, group) * format::kTileRows);
      scales[0] = tile_scales[row], scales[1] = tile_scales[row + 8];
    }
    typename K::Sums sums;
    u32 held = 0;
#pragma unroll 1
    for (const int end = min(last, (panel + 1) * args.split.items_per_panel); item < end;) {
      const u32 x = ring.x();
      const u32 empty = ring.empty();
      Word a, a1;
      Word& b = K::kMode == 1 ? a1 : a;
      decoder.decode(0, a);
      if (K::kMode == 1) {
        await_wgmmas<0>();
        if (lane == 0 && held != 0) arrive(held);
      }
      sums.template add<K::kMode>(a, x);
      // After the last item, the next decoder is one more for the same tile, and is never used.
      if (++item < last) ring.advance();
      const Decoder current = decoder;
      if constexpr (K::kLooksAhead) decoder = await_tile();
      current.decode(1, b);
      sums.template add<K::kMode>(b, x + K::kBoxBytes);
      if (K::kMode == 0 && lane == 0) arrive(empty);
      held = empty;
      if constexpr (!K::kLooksAhead) decoder = await_tile();
    }
    if (K::kMode == 1) {
      await_wgmmas<0>();
      if (lane == 0) arrive(held);
    }
    sums.finish();

    const int tokens = args.tokens - (panel % args.split.chunks * K::kTokens) - (lane % 4 * 2);
    float* out = args.partials + ((u64{blockIdx.x} + panel) * kBandRows * K::kTokens) + (lane % 4 * 2 * kBandRows) +
                 (group * format::kTileRows) + row;
#pragma unroll
    for (int i = 0; i < K::Sums::kValues; ++i) {
      const int token = (i / 4 * 8) + (i % 2);
      if (token < tokens) out[(token * kBandRows) + (i / 2 % 2 * 8)] = sums.values[i] * scales[i / 2 % 2];
    }
  }
}

template <typename K>
__global__ void __maxnreg__(K::kRegisters) multiply(const __grid_constant__ Arguments args) {
  extern __shared__ std::uint8_t ring_memory[];
  __shared__ u64 barriers[2 * kMaxStages];
  release_next_kernel();
  if (threadIdx.x < 2 * kMaxStages) {
    init_barrier(shared_address(&barriers[threadIdx.x]), threadIdx.x < kMaxStages ? K::kGroups : K::kConsumerWarps);
  }
  const int first = args.split.first_item(static_cast<int>(blockIdx.x));
  const int last = args.split.first_item(static_cast<int>(blockIdx.x) + 1);
  const int warp = warp_index();
  const Ring<K> ring(args, uniform(round_up<u32>(shared_address(ring_memory), kSwizzleGroupBytes)),
                     uniform(shared_address(barriers)));
  __syncthreads();

  if (warp >= K::kConsumerWarps) {
    if constexpr (K::kWide) shrink_registers<32>();
    if (warp == K::kConsumerWarps) produce<K>(args, ring, first, last);
  } else {
    if constexpr (K::kWide) grow_registers<K::kGroups == 4 ? 112 : 232>();
    consume<K>(args, ring, first, last, warp);
  }
}

}  // namespace halfweight::gpu::flat
