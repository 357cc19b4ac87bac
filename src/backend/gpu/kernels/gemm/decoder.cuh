// The decoder of a codec's strips, and what a block needs that decodes one tile at a time.
#pragma once

#include <type_traits>

#include "backend/gpu/kernels/gemm/grouped_decoder.cuh"
#include "backend/gpu/kernels/gemm/packed_matrix.h"
#include "backend/gpu/kernels/gemm/slot_decoder.cuh"
#include "backend/gpu/kernels/gemm/word_decoder.cuh"

namespace halfweight::gpu {

/// A codec and a 16-bit type, as a kernel's template argument. nvcc cannot pass a `format::Codec` itself to a kernel.
template <format::Mask M, format::ValueCode V, DType T>
struct Decoding {
  static constexpr format::Codec kCodec{M, V};
  static constexpr DType kType = T;
  static constexpr bool kHasRowScales = has_row_scales(kCodec);
  using Decoder =
      std::conditional_t<has_slots(kCodec), SlotDecoder<M, V>,
                         std::conditional_t<is_grouped(kCodec), GroupedDecoder<M, V, T>, WordDecoder<M, V, T>>>;
};

/// Calls `visit(pair, half)` for each register of a decoded word. Its two weights are of row lane / 4 + 8 * half.
template <int Steps, typename Visit>
__device__ __forceinline__ void for_each_register(Fragment (&steps)[Steps], const Visit& visit) {
#pragma unroll
  for (int i = 0; i < 4 * Steps; ++i) visit(steps[i / 4][i % 4], i % 2);
}

template <typename Visit>
__device__ __forceinline__ void for_each_register(SparseWord<1>& a, const Visit& visit) {
  for_each_register(a.slots[0], visit);
}

inline constexpr int kTileThreads = format::kStrips * kWarpSize;

template <typename Decoder>
using StripScratch = uint4[(Decoder::kScratchBytes / sizeof(uint4)) + 1];

/// A block of `kTileThreads` copies the tile that lies between two entries of the index.
__device__ __forceinline__ void copy_tile(uint4* to, const TileView& matrix, u32 start, u32 end) {
  constexpr int kAtOnce = 4;
  const auto* from = reinterpret_cast<const uint4*>(matrix.tile(start));
#pragma unroll 1
  for (u32 first = threadIdx.x; first < end - start; first += kAtOnce * kTileThreads) {
    uint4 pieces[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) pieces[i] = from[min(first + (i * kTileThreads), end - start - 1)];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + (i * kTileThreads) < end - start) to[first + (i * kTileThreads)] = pieces[i];
    }
  }
}

}  // namespace halfweight::gpu
