// How a consumer warp of the FP8 kernel turns its strip of a tile into the tensor cores' A operand.
#pragma once

#include "backend/gpu/kernels/common/fp8_levels.cuh"
#include "backend/gpu/kernels/common/ptx/operand.cuh"
#include "backend/gpu/kernels/fp8_gemm/fp8_gemm.h"
#include "backend/gpu/kernels/gemm/grouped_decoder.cuh"

namespace halfweight::gpu::fp8 {

/// A fragment of levels covers two steps. Each of its registers has a lane's four weights of one step and row.
inline constexpr int kFragmentColumns = 2 * format::kStepSize;
inline constexpr int kWordFragments = format::kStepsPerWord / 2;
using LevelWord = Fragment[kWordFragments];

template <bool HasGroupScales>
class Fp8Tiles {
 public:
  static constexpr bool kHasGroupScales = HasGroupScales;

  __device__ Fp8Tiles(const Weights& weights, int /*tile_row*/, int strip) : weights_(weights), strip_(strip) {}

  __device__ __forceinline__ void load(u32 tile, int word, LevelWord& a) const {
#pragma unroll
    for (int i = 0; i < kWordFragments; ++i) {
      const auto levels =
          shared_at<uint4>(tile + format::levels_at(kType, strip_, (word * kWordFragments) + i, lane_index()));
      // In a tile, the bytes of the lane's two rows alternate.
      a[i][0] = permute(levels.x, levels.y, 0x6420), a[i][1] = permute(levels.x, levels.y, 0x7531);
      a[i][2] = permute(levels.z, levels.w, 0x6420), a[i][3] = permute(levels.z, levels.w, 0x7531);
    }
  }

  /// Those of the lane's two rows.
  __device__ __forceinline__ void load_scales(u32 tile, float (&scales)[2]) const {
    const u32 at = tile + format::records_at(kType) + (sizeof(Half) * format::record_entry(strip_, lane_index()));
    const bool is_wide = weights_.layout.fields == format::GroupFields::kLowParts;
    const float2 high = widen_pair(shared_at<u32>(at), weights_.dtype);
    const float2 low = widen_pair(is_wide ? shared_at<u32>(at + format::low_parts_at(kType)) : 0, weights_.dtype);
    scales[0] = (high.x + low.x) * weights_.unit, scales[1] = (high.y + low.y) * weights_.unit;
  }

 private:
  static constexpr auto kType = format::LevelType::kFp8;

  const Weights& weights_;
  int strip_;
};

/// Decodes the weights as the exact GEMMs do, and rounds them. That fits beside the tensor cores' work.
template <DType T>
class Int4Tiles {
 public:
  static constexpr bool kHasGroupScales = false;

  __device__ Int4Tiles(const Weights& weights, int tile_row, int strip) : weights_(weights), strip_(strip) {
    const float* const first = weights.level_factors + (tile_row * format::kTileRows) + (strip * format::kStepSize);
    factors_[0] = first[lane_index() / 4], factors_[1] = first[(lane_index() / 4) + 8];
  }

  __device__ __forceinline__ void load(u32 tile, int word, LevelWord& a) const {
    typename Decoding::Word pairs;
    Decoding(tile, strip_, lane_index(), weights_.layout).decode(word, pairs);
#pragma unroll
    for (int i = 0; i < 2 * format::kStepsPerWord; ++i) {
      const Fragment& step = pairs[i / 2];
      a[i / 4][i % 4] = quad_levels<T>(step[i % 2], step[(i % 2) + 2], factors_[i % 2]);
    }
  }

 private:
  using Decoding = format::GroupedDecoding<format::LevelType::kInt4, T, GroupedInstructions<T>>;

  const Weights& weights_;
  int strip_;
  float factors_[2];
};

/// A plain bfloat16 matrix, which arrives as swizzled boxes. Such a tile has the bytes of an FP8 one, and half its
/// columns.
class PlainTiles {
 public:
  static constexpr bool kHasGroupScales = false;

  __device__ PlainTiles(const Weights& /*weights*/, int /*tile_row*/, int strip) : strip_(strip) {}

  __device__ __forceinline__ void load(u32 tile, int word, LevelWord& a) const {
#pragma unroll
    for (int i = 0; i < kWordFragments; ++i) {
      const int piece = (2 * ((word * kWordFragments) + i)) + (lane_index() / 16);
      load_matrices(a[i], tile + swizzled((strip_ * format::kStepSize) + (lane_index() % 16), piece));
    }
  }

 private:
  int strip_;
};

}  // namespace halfweight::gpu::fp8
