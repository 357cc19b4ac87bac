// What the flat kernel's producer and consumers share: its configuration, and the ring of stages in shared memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "backend/gpu/kernels/common/ptx/bulk.cuh"
#include "backend/gpu/kernels/gemm/accumulators.cuh"
#include "backend/gpu/kernels/gemm/bitmap_scan.cuh"
#include "backend/gpu/kernels/gemm/flat_gemm.h"
#include "backend/gpu/kernels/sync/barrier.cuh"

namespace halfweight::gpu::flat {

inline constexpr int kMaxStages = 8;
inline constexpr int kMaxGroups = 4;
/// A token has this many pieces of 16 bytes in a stage.
inline constexpr int kRowPieces = format::kTileColumns / 8;
/// The stages whose weights are requested before x exists. The first x queues behind them, so more is slower,
/// as is prefetching further ones into L2.
inline constexpr int kEarlyStages = 2;

/// In the pool, a tile has the same place within a cache line as in memory. Bulk copies are some 4% slower otherwise.
constexpr int most_room(int tile_bytes) {
  return round_up(tile_bytes + kLineBytes - format::kTileAlignment, kLineBytes);
}

/// The ring's barriers and the addresses of its tiles, in shared memory.
struct RingControl {
  /// [word][full, empty][stage].
  u64 barriers[2 * format::kWords * kMaxStages];
  u32 tiles[kMaxStages][kMaxGroups];
};

/// Whether a warp prepares the next tile's decoder beside its work on this one, which pays where decoding takes
/// longest. The persistent kernel has no room for two items of a 16-bit bitmap's largest tiles.
constexpr bool looks_ahead(format::Codec codec, FlatTile tile, bool persistent) {
  return is_bitmap(codec) && tile.tokens <= 64 && !(persistent && codec.values == format::ValueCode::kBits16);
}

/// With room for fewer of the largest tiles, Hopper's ring could jam. The producer lays out its `opening` items before
/// it can wait. Later the pool holds an item, or two if consumers look ahead, and the gap at its end.
constexpr int fewest_tiles(int groups, int opening, bool ahead) {
  return std::max(groups * opening, (groups * (ahead ? 2 : 1)) + 1);
}

template <typename D, FlatTile Tile, bool Persistent = false, KernelSet On = kKernelSet>
struct Config : D {
  static constexpr bool kOnHopper = On == KernelSet::kHopper;
  /// With more tokens, a bitmap's scan would wait too long for the tensor cores. The persistent kernel has registers
  /// for only one word's scan ahead of time.
  static constexpr bool kScansOnTensorCores = kOnHopper && is_bitmap(D::kCodec) && Tile.tokens <= 64;
  using Decoder =
      std::conditional_t<kScansOnTensorCores, TensorScanDecoder<typename D::Decoder, Persistent ? 1 : format::kWords>,
                         typename D::Decoder>;
  using Sums = std::conditional_t<Tile.is_gemv(), ScalarSums<D::kType, Tile.tokens>, TensorSums<D::kType, Tile.tokens>>;
  static __device__ Sums start_sums(const Work& /*args*/) { return {}; }
  static constexpr int kTokens = Tile.tokens;
  static constexpr int kGroups = Tile.groups;
  static constexpr int kConsumerWarps = kGroups * format::kStrips;
  /// Whether the accumulators need more registers than a warp starts with, which a whole producer warpgroup gives up.
  static constexpr bool kWide = kTokens * kGroups > 256;
  static constexpr bool kLooksAhead = kOnHopper && looks_ahead(D::kCodec, Tile, Persistent);
  /// A warp decodes both words before it multiplies, so that its warpgroup waits for the tensor cores once an item. For
  /// a bitmap that gains only in this one tile. 4-bit levels have the least time for an item, and registers to spare.
  static constexpr bool kWaitsOnce = (kLooksAhead && kTokens == 64 && kGroups == 4) ||
                                     (kOnHopper && traits_of(D::kCodec.values).bits == 4 && kTokens <= 64);
  /// Whether a warp decodes the next word while the tensor cores multiply. The ring then has few stages, so a stage's
  /// second box of x has barriers of its own, and the rest of the stage is refilled half an item sooner.
  static constexpr bool kOverlaps = kTokens > 64 && kGroups == 2;
  static constexpr int kFewestTiles = kOnHopper ? fewest_tiles(kGroups, kEarlyStages, kLooksAhead) : kGroups;
  /// In the persistent kernel, tiles arrive long before x, which therefore has barriers of its own.
  static constexpr bool kPersistent = Persistent;
  static constexpr int kProducerWarps = kOnHopper ? 1 : kGroups;
  static constexpr int kThreads = (kGroups * kWarpgroupSize) + (kWide ? kWarpgroupSize : kProducerWarps * kWarpSize);
  /// Narrow kernels leave room on the SM, so that the next kernel is already waiting there when this one ends. With
  /// registers to spare, ptxas would keep a bitmap's addresses in them, and not in uniform ones.
  static constexpr int kRegisters = [] {
    if (kOnHopper && kTokens <= 16) return 72;
    return kLooksAhead && kTokens == 32 ? 88 : 65536 / round_up(kThreads, kWarpgroupSize) / 8 * 8;
  }();
  static constexpr int kBoxBytes = box_rows(kTokens) * kSwizzleBytes;
  /// The persistent kernel's x has padding; see persistent/block.cuh.
  static constexpr int kXBytes = (format::kWords * kBoxBytes) + (Persistent ? kBankBytes : 0);
  static constexpr int kScratchBytes = kConsumerWarps * D::Decoder::kScratchBytes;
};

/// A narrow ring takes no more than this, which leaves room on the SM for decode attention.
inline constexpr int kNarrowRingBytes = 144 * 1024;
/// Left free for the blocks of the next kernel, each of which needs 1 KB to wait beside this one.
inline constexpr int kSpareBytes = 4 * 1024;

/// Sets the ring's stages and pool in `work`, and returns the dynamic shared memory that a block then needs.
template <typename K>
std::size_t size_ring(const PackedMatrix& matrix, const DeviceInfo& device, bool narrow, Work& work) {
  constexpr int kOtherBytes = kSwizzleGroupBytes + format::kTileOverread + K::kScratchBytes;
  const int item_bytes = K::kGroups * most_room(matrix.mean_tile());
  const int least_pool = K::kFewestTiles * most_room(matrix.largest_tile);
  const auto needed = [&](int stages) { return (stages * K::kXBytes) + std::max(least_pool, stages * item_bytes); };
  int available = device.shared_bytes - kOtherBytes - int{sizeof(RingControl)};
  if (K::kOnHopper && needed(kEarlyStages) <= available - kSpareBytes) available -= kSpareBytes;
  if (narrow) available = std::min(available, std::max(kNarrowRingBytes, needed(3) + item_bytes));

  work.stages = kMaxStages;
  while (work.stages > kEarlyStages && needed(work.stages) > available) --work.stages;
  work.pool_bytes = available - (work.stages * K::kXBytes);
  if (work.pool_bytes < least_pool) throw Error("this GPU has too little shared memory for the matrix's tiles");
  return available + kOtherBytes;
}

__device__ inline int own_chunk() { return static_cast<int>(blockIdx.x); }
/// Later splits get lower block indices, so that they start first; flat_epilogue.cuh says why.
__device__ inline int own_split() { return static_cast<int>(gridDim.y - 1 - blockIdx.y); }

/// Where a piece of a token's columns lies within a stage's x.
template <typename K>
__device__ u32 piece_of_x(int token, int piece) {
  return (piece / 8 * K::kBoxBytes) + swizzled(token, piece % 8);
}

struct Place {
  int stage = 0;
  u32 parity = 0;
};

/// One warp's position in the ring, and the addresses of the stage there.
template <typename K>
class Ring {
 public:
  __device__ Ring(const Work& args, u32 memory, u32 control, Place place = {})
      : x_(memory + K::kScratchBytes), control_(control), args_(args), stage_(place.stage), parity_(place.parity) {}

  __device__ u32 scratch(int warp) const { return x_ - K::kScratchBytes + (warp * K::Decoder::kScratchBytes); }
  __device__ format::GroupLayout group_layout() const { return args_.matrix.group_layout; }
  __device__ u32 x() const { return x_ + (stage_ * K::kXBytes); }
  __device__ u32 pool() const { return x_ + (args_.stages * K::kXBytes); }
  /// The shared address of a group's tile, which is there once `full` is.
  __device__ u32& tile(int group) const {
    return shared_at<u32>(control_ + offsetof(RingControl, tiles) + (((stage_ * kMaxGroups) + group) * sizeof(u32)));
  }
  /// The barriers of a word's box of x. The tiles go with the first.
  __device__ u32 full(int word = 0) const { return control_ + ((stage_ + (word * 2 * kMaxStages)) * kBarrierBytes); }
  __device__ u32 empty(int word = 0) const { return full(word) + (kMaxStages * kBarrierBytes); }
  __device__ u32 empty_of(int stage) const { return control_ + ((kMaxStages + stage) * kBarrierBytes); }
  __device__ u32 parity() const { return parity_; }
  __device__ Place place() const { return {stage_, parity_}; }

  /// Every lane of a consumer warp calls it with one of the `empty` barriers.
  __device__ void release(u32 barrier) const {
    if (lane_index() == 0) arrive(barrier);
  }

  /// A producer calls it from the place after its last item. It returns once the consumers have released that item, and
  /// so keeps a deadline on their waits until the end.
  __device__ void await_drained() {
    advance(args_.stages - 1);
    await_phase<K::kPersistent>(empty(), parity_ ^ 1U);
  }

  __device__ void advance(int stages = 1) {
    stage_ += stages;
    if (stage_ >= args_.stages) stage_ -= args_.stages, parity_ ^= 1U;
  }

 private:
  u32 x_;
  u32 control_;
  const Work& args_;
  int stage_;
  u32 parity_;
};

/// Every thread calls it, before a block barrier. If threads other than the producer's bring x, `gatherers` is their
/// count.
template <typename K>
__device__ void init_ring(RingControl& control, int gatherers = 0) {
  init_barriers<K::kConsumerWarps>(control.barriers, (K::kOverlaps || K::kPersistent ? 4 : 2) * kMaxStages, [&](int i) {
    const int kind = i / kMaxStages;
    if (kind % 2 == 1) return K::kConsumerWarps;
    return kind == 0 ? (K::kGroups * (K::kOnHopper ? 1 : kWarpSize + 1)) + gatherers : max(1, gatherers);
  });
}

/// A warpgroup past the end of the matrix repeats the last row of tiles, into rows that nobody reads.
template <typename K>
__device__ int tile_row_of(const Work& args, int band, int group) {
  return min((band * K::kGroups) + group, args.matrix.tile_rows - 1);
}

}  // namespace halfweight::gpu::flat
