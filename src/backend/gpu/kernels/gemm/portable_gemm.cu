// The flat GEMM on CUDA cores: up to eight tokens times a packed matrix, through the decoders of the other kernel sets.
//
// A block takes one split of `StreamK`, and each of its warps a strip of every tile. It copies a tile and its columns
// of x into shared memory, and multiplies them, with a barrier after each. An SM's other blocks hide the copy.
#define HALFWEIGHT_PORTABLE

#include "backend/gpu/kernels/gemm/decoder.cuh"
#include "backend/gpu/kernels/gemm/flat_gemm.h"

namespace halfweight::gpu {
namespace {

constexpr int kTokens = kPortableTile.tokens;
static_assert(kTileThreads == format::kTileColumns, "a thread fetches a column of x");

struct Arguments : flat::Work {
  const Half* x;
  int columns;
};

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

template <typename K>
__device__ __forceinline__ void write_partial(const Arguments& args, const Sums<K::kType>& sums, int band, int tokens) {
  const int row = (warp_index() * format::kStepSize) + (lane_index() / 4);
  const int partial_index =
      args.schedule.partial_index(static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.y), band);
  float* const out = row_at(args.partials, partial_index, args.schedule.partial_floats()) + row;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float scale = K::kHasRowScales ? args.matrix.scales[(band * format::kTileRows) + row + (8 * half)] : 1;
    for_each_token(tokens, [&](int token) {
      const float total = lanes_total<1, 4>(sums.values[token][half]);
      if (lane_index() % 4 == 0) out[(token * format::kTileRows) + (8 * half)] = total * scale;
    });
  }
}

template <typename K>
__global__ void __launch_bounds__(kTileThreads, kPortableBlocks) multiply(const Arguments args) {
  extern __shared__ uint4 tile[];
  using Decoder = typename K::Decoder;
  __shared__ __align__(16) Inputs x;
  __shared__ StripScratch<Decoder> scratches[format::kStrips];
  const int strip = warp_index();
  const u32 scratch = Decoder::prepare(shared_address(&scratches[strip]));
  const int first_token = static_cast<int>(blockIdx.x) * kTokens;
  const int tokens = min(kTokens, args.tokens - first_token);
  const int last = args.schedule.first_item(static_cast<int>(blockIdx.y) + 1);
  // With bands of one row of tiles, an item's number is its tile's.
  int item = args.schedule.first_item(static_cast<int>(blockIdx.y));
  u32 start = args.matrix.starts[item];
  u32 end = args.matrix.starts[item + 1];
  for (int band = item / args.schedule.items_per_band; item < last; ++band) {
    const int band_start = band * args.schedule.items_per_band;
    Sums<K::kType> sums;
    for (; item < min(last, band_start + args.schedule.items_per_band); ++item) {
      const u32 next_end = args.matrix.starts[min(item + 2, last)];
      const int column = ((item - band_start) * format::kTileColumns) + static_cast<int>(threadIdx.x);
      Half inputs[kTokens] = {};
      for_each_token(tokens, [&](int token) {
        if (column < args.columns) inputs[token] = row_at(args.x, first_token + token, pitch_of(args.columns))[column];
      });
      copy_tile(tile, args.matrix, start, end);
      for_each_token(tokens, [&](int token) { x[token][threadIdx.x] = widen_half(inputs[token], K::kType); });
      start = end, end = next_end;
      __syncthreads();

      const Decoder decoder(shared_address(tile), strip, scratch, args.matrix.group_layout);
#pragma unroll
      for (int word = 0; word < format::kWords; ++word) {
        typename Decoder::Word a;
        decoder.decode(word, a);
        sums.add(a, word, x, tokens);
      }
      __syncthreads();
    }
    write_partial<K>(args, sums, band, tokens);
  }
}

}  // namespace

void launch_portable_flat(const PackedMatrix& matrix, const FlatProblem& problem, Stream stream) {
  const Grid grid{.blocks = dim3(problem.schedule.chunks, problem.schedule.splits),
                  .threads = kTileThreads,
                  .shared_bytes = static_cast<std::size_t>(matrix.largest_tile) + format::kTileOverread};
  const Arguments args{flat::work_for(matrix, problem), problem.x, matrix.columns};
  with_codec(matrix,
             [&]<format::Codec C, DType T>() { launch<multiply<Decoding<C.mask, C.values, T>>>(grid, stream, args); });
}

}  // namespace halfweight::gpu
