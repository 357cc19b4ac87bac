// How a portable block multiplies tiles, with a warp for each strip. It copies a tile and its columns of x into shared
// memory, and multiplies them, with a barrier after each. An SM's other blocks hide the copy.
#pragma once

#include "backend/gpu/kernels/gemm/decoder.cuh"
#include "backend/gpu/kernels/gemm/flat_gemm.h"

namespace halfweight::gpu::portable {

inline constexpr int kTokens = kPortableTile.tokens;
static_assert(kTileThreads == format::kTileColumns, "a thread fetches a column of x");

using Inputs = float[kTokens][format::kTileColumns];

/// A loop that is sure to be unrolled, so that what it indexes stays in registers. Clang would keep this one rolled.
template <int Token = 0, typename Visit>
__device__ __forceinline__ void for_each_token(int tokens, const Visit& visit) {
  if constexpr (Token < kTokens) {
    if (Token >= tokens) return;
    visit(Token);
    for_each_token<Token + 1>(tokens, visit);
  }
}

/// A lane's part of the sums of rows lane / 4 and lane / 4 + 8 of a strip.
template <DType T>
struct Sums {
  float values[kTokens][2] = {};

  __device__ __forceinline__ void add(const DenseWord& a, int word, const Inputs& x, int tokens) {
    const int first = (word * format::kStepsPerWord * format::kStepSize) + (lane_index() % 4 * 2);
    for_each_token(tokens, [&](int token) {
#pragma unroll
      for (int i = 0; i < 4 * format::kStepsPerWord; ++i) {
        add(token, i % 2, a[i / 4][i % 4], *reinterpret_cast<const float2*>(&x[token][first + (i / 2 * 8)]));
      }
    });
  }

  template <int Operands>
  __device__ __forceinline__ void add(const SparseWord<Operands>& a, int word, const Inputs& x, int tokens) {
    for_each_pair(a, word, [&](int pair, u32 slots, int column, u32 positions) {
      for_each_token(tokens, [&](int token) {
        add(token, pair % 2, slots, {x[token][column + (positions % 4)], x[token][column + (positions / 4)]});
      });
    });
  }

 private:
  __device__ __forceinline__ void add(int token, int half, u32 pair, float2 inputs) {
    const float2 weights = widen_pair<T>(pair);
    values[token][half] = fmaf(weights.x, inputs.x, fmaf(weights.y, inputs.y, values[token][half]));
  }
};

/// The dynamic shared memory of a block.
inline std::size_t shared_bytes_for(const PackedMatrix& matrix) {
  return static_cast<std::size_t>(matrix.largest_tile) + format::kTileOverread;
}

template <typename K>
class TileMultiplier {
 public:
  __device__ __forceinline__ TileMultiplier() {
    __shared__ StripScratch<Decoder> scratches[format::kStrips];
    scratch_ = Decoder::prepare(shared_address(&scratches[strip_]));
  }

  /// Multiplies the tiles from `first` up to `last`, which lie in one row of tiles, by up to `kTokens` rows of x.
  __device__ __forceinline__ Sums<K::kType> multiply(const TileView& matrix, int first, int last, const Half* x,
                                                     int tokens, int columns) const {
    extern __shared__ uint4 tile[];
    __shared__ __align__(16) Inputs widened;
    Sums<K::kType> sums;
    u32 start = matrix.starts[first];
    u32 end = matrix.starts[first + 1];
    int column = (first % matrix.tiles_per_row * format::kTileColumns) + static_cast<int>(threadIdx.x);
    for (int index = first; index < last; ++index, column += format::kTileColumns) {
      const u32 next_end = matrix.starts[min(index + 2, last)];
      Half inputs[kTokens] = {};
      for_each_token(tokens, [&](int token) {
        if (column < columns) inputs[token] = row_at(x, token, pitch_of(columns))[column];
      });
      copy_tile(tile, matrix, start, end);
      for_each_token(tokens, [&](int token) { widened[token][threadIdx.x] = widen_half(inputs[token], K::kType); });
      start = end, end = next_end;
      __syncthreads();

      const Decoder decoder(shared_address(tile), strip_, scratch_, matrix.group_layout);
#pragma unroll
      for (int word = 0; word < format::kWords; ++word) {
        typename Decoder::Word a;
        decoder.decode(word, a);
        sums.add(a, word, widened, tokens);
      }
      __syncthreads();
    }
    return sums;
  }

 private:
  using Decoder = typename K::Decoder;

  int strip_ = warp_index();
  u32 scratch_;
};

}  // namespace halfweight::gpu::portable
