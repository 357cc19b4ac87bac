// What prefill attention keeps in shared memory, and its two GEMMs on that.
//
// Queries, keys and values all lie as swizzled boxes of 64 channels, with a row for each query or key. The queries have
// one place. Tiles of keys and of values take turns in a ring of stages.
#pragma once

#include "backend/gpu/kernels/attention/attention.h"
#include "backend/gpu/kernels/common/ptx/warpgroup.cuh"
#include "backend/gpu/kernels/sync/barrier.cuh"
#include "backend/gpu/runtime/tensor_map.h"

namespace halfweight::gpu {

inline constexpr int kConsumerGroups = 2;
inline constexpr int kConsumerWarps = 4 * kConsumerGroups;
inline constexpr int kProducerWarps = 4;
static_assert(kTileQueries == 16 * kConsumerWarps);

/// These fill the 227 KB of an SM on Hopper, and the 99 KB that the smaller GPUs of Ampere have.
template <int D>
struct Tile {
  static constexpr bool kHopper = kKernelSet == KernelSet::kHopper;
  static constexpr int kKeys = D <= 128 ? (kHopper ? 128 : 64) : (kHopper ? 64 : 16);
  static constexpr int kStages = D == 64 ? 8 : !kHopper ? 4 : D == 128 ? 6 : 5;

  static constexpr int kPages = kKeys / kPageTokens;
  static constexpr int kBoxes = D / kBoxColumns;
  static constexpr int kPageBoxBytes = kPageTokens * kSwizzleBytes;
  static constexpr int kBoxBytes = kKeys * kSwizzleBytes;
  static constexpr int kBytes = kBoxes * kBoxBytes;
  static constexpr int kQueryBoxBytes = kTileQueries * kSwizzleBytes;
  static constexpr int kRingAt = kBoxes * kQueryBoxBytes;
  static constexpr int kScalesAt = kRingAt + (kStages * kBytes);
  static constexpr int kBarriersAt = kScalesAt + (kStages * kKeys);
  static constexpr int kSharedBytes = kBarriersAt + (2 * kStages * kBarrierBytes) + kSwizzleGroupBytes;
};

/// Shared addresses. Turns count the tiles that pass through the ring: keys on even turns, their values on odd ones.
template <int D>
struct TileRing {
  using Layout = Tile<D>;

  /// A multiple of `kSwizzleGroupBytes`.
  u32 queries;

  __device__ TileRing() {
    extern __shared__ std::uint8_t memory[];
    queries = round_up<u32>(shared_address(memory), kSwizzleGroupBytes);
  }

  __device__ u32 tile(u32 turn) const { return queries + Layout::kRingAt + (stage(turn) * Layout::kBytes); }
  /// The codes of the tile's scales, if the cache is FP8.
  __device__ u32 scales(u32 turn) const { return queries + Layout::kScalesAt + (stage(turn) * Layout::kKeys); }
  __device__ u32 full(u32 turn) const { return queries + Layout::kBarriersAt + (stage(turn) * kBarrierBytes); }
  __device__ u32 empty(u32 turn) const { return full(turn) + (Layout::kStages * kBarrierBytes); }
  static __device__ u32 stage(u32 turn) { return turn % Layout::kStages; }
  static __device__ u32 parity(u32 turn) { return turn / Layout::kStages % 2; }
};

/// From the start of a box to a slice of 16 channels, in boxes of this size.
__device__ constexpr int slice_offset(int slice, int box_bytes) { return (slice / 4 * box_bytes) + (slice % 4 * 32); }

#ifdef HALFWEIGHT_AMPERE
/// scores = queries keys^T, for the warpgroup whose first query is at `queries`.
template <DType T, int D>
__device__ __forceinline__ void multiply_keys(float (&scores)[Tile<D>::kKeys / 2], u32 queries, u32 keys) {
  const int row = (static_cast<int>(threadIdx.x) % kWarpgroupSize / kWarpSize * 16) + (lane_index() % 16);
#pragma unroll
  for (float& score : scores) score = 0;
#pragma unroll
  for (int slice = 0; slice < D / 16; ++slice) {
    Fragment a;
    load_matrices(a,
                  swizzled_operand(queries, slice_offset(slice, Tile<D>::kQueryBoxBytes)).at(row, lane_index() / 16));
    wgmma<T, Tile<D>::kKeys>(scores, a, swizzled_operand(keys, slice_offset(slice, Tile<D>::kBoxBytes)));
  }
}

/// out += weights values.
template <DType T, int D>
__device__ __forceinline__ void multiply_values(float (&out)[D / 2], const Fragment (&weights)[Tile<D>::kPages],
                                                u32 values) {
  using Layout = Tile<D>;
#pragma unroll
  for (int i = 0; i < Layout::kPages * Layout::kBoxes; ++i) {
    const int page = i / Layout::kBoxes;
    const int box = i % Layout::kBoxes;
    wgmma<T, kBoxColumns, Operand::kTransposed>(
        out + (box * kBoxColumns / 2), weights[page],
        swizzled_operand(values, (box * Layout::kBoxBytes) + (page * Layout::kPageBoxBytes)));
  }
}
#else
/// d (64 x N) = a b, plus d if `Adds`, with both operands in shared memory.
template <DType T, int N, bool Adds>
__device__ inline void wgmma_from_shared(float* d, u64 a, u64 b) {
#define HALFWEIGHT_SHARED_WGMMA_AS(n, type, operands, ...)                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" n "k16.f32." type "." type " " operands ",1,1,0,0;" \
               : __VA_ARGS__                                                                           \
               : "l"(a), "l"(b), "n"(Adds ? 1 : 0))
#define HALFWEIGHT_SHARED_WGMMA(n, ...)                 \
  if constexpr (T == DType::kBFloat16) {                \
    HALFWEIGHT_SHARED_WGMMA_AS(n, "bf16", __VA_ARGS__); \
  } else {                                              \
    HALFWEIGHT_SHARED_WGMMA_AS(n, "f16", __VA_ARGS__);  \
  }
  if constexpr (N == 64) {
    HALFWEIGHT_SHARED_WGMMA("64", "{" HALFWEIGHT_LIST32 "},%32,%33,%34", HALFWEIGHT_D32(0))
  } else {
    static_assert(N == 128);
    HALFWEIGHT_SHARED_WGMMA("128", "{" HALFWEIGHT_LIST64 "},%64,%65,%66", HALFWEIGHT_D32(0), HALFWEIGHT_D32(32))
  }
#undef HALFWEIGHT_SHARED_WGMMA
#undef HALFWEIGHT_SHARED_WGMMA_AS
}

template <DType T, int D>
__device__ __forceinline__ void multiply_keys(float (&scores)[Tile<D>::kKeys / 2], u32 queries, u32 keys) {
  using Layout = Tile<D>;
  wgmma_from_shared<T, Layout::kKeys, false>(scores, swizzled_operand(queries, 0), swizzled_operand(keys, 0));
#pragma unroll
  for (int slice = 1; slice < D / 16; ++slice) {
    wgmma_from_shared<T, Layout::kKeys, true>(scores,
                                              swizzled_operand(queries, slice_offset(slice, Layout::kQueryBoxBytes)),
                                              swizzled_operand(keys, slice_offset(slice, Layout::kBoxBytes)));
  }
}

template <DType T, int D>
__device__ __forceinline__ void multiply_values(float (&out)[D / 2], const Fragment (&weights)[Tile<D>::kPages],
                                                u32 values) {
  using Layout = Tile<D>;
  // A transposed operand that is wider than a box has the distance between its boxes in bits 16 and up of its
  // description, in units of 16 bytes. `swizzled_operand` puts 1 there.
  constexpr int kBoxDistance = ((Layout::kBoxBytes / 16) - 1) << 16U;
#pragma unroll
  for (int page = 0; page < Layout::kPages; ++page) {
    wgmma<T, D, Operand::kTransposed>(out, weights[page],
                                      swizzled_operand(values, (page * Layout::kPageBoxBytes) + (16 * kBoxDistance)));
  }
}
#endif

struct PrefillArguments : AttentionArguments {
  PrefillTables list;
  /// Whether `cache` is the copy that widen_pages.cuh makes.
  bool reads_copy;
  /// For Hopper's bulk copies from a 16-bit cache: each head page is a plane, and a box has 16 of its rows.
  CUtensorMap cache_map;
};

}  // namespace halfweight::gpu
