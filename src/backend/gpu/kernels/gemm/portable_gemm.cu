// The flat GEMM on CUDA cores: up to eight tokens times a packed matrix, through the decoders of the other kernel sets.
//
// A block takes one split of `StreamK`.
#define HALFWEIGHT_PORTABLE

#include "backend/gpu/kernels/gemm/portable_tiles.cuh"

namespace halfweight::gpu {
namespace {

using portable::for_each_token;
using portable::kTokens;
using portable::shared_bytes_for;
using portable::Sums;
using portable::TileMultiplier;

struct Arguments : flat::Work {
  const Half* x;
  int columns;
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
  TileMultiplier<K> multiplier;
  const int first_token = static_cast<int>(blockIdx.x) * kTokens;
  const int tokens = min(kTokens, args.tokens - first_token);
  const int last = args.schedule.first_item(static_cast<int>(blockIdx.y) + 1);
  const Half* const x = row_at(args.x, first_token, pitch_of(args.columns));
  // With bands of one row of tiles, an item's number is its tile's.
  int item = args.schedule.first_item(static_cast<int>(blockIdx.y));
  for (int band = item / args.schedule.items_per_band; item < last; ++band) {
    const int end = min(last, (band + 1) * args.schedule.items_per_band);
    const Sums<K::kType> sums = multiplier.multiply(args.matrix, item, end, x, tokens, args.columns);
    item = end;
    write_partial<K>(args, sums, band, tokens);
  }
}

}  // namespace

void launch_portable_flat(const PackedMatrix& matrix, const FlatProblem& problem, Stream stream) {
  const Grid grid{.blocks = dim3(problem.schedule.chunks, problem.schedule.splits),
                  .threads = kTileThreads,
                  .shared_bytes = shared_bytes_for(matrix)};
  const Arguments args{flat::work_for(matrix, problem), problem.x, matrix.columns};
  with_codec(matrix,
             [&]<format::Codec C, DType T>() { launch<multiply<Decoding<C.mask, C.values, T>>>(grid, stream, args); });
}

}  // namespace halfweight::gpu
