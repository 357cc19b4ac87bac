// The grouped GEMM on CUDA cores. A block multiplies one chunk by one row of its expert's tiles. The grid has room for
// the most chunks that the step can have, and the blocks without one end at once.
#define HALFWEIGHT_PORTABLE

#include "backend/gpu/kernels/experts/grouped_gemm.h"
#include "backend/gpu/kernels/gemm/activation.cuh"
#include "backend/gpu/kernels/gemm/portable_tiles.cuh"

namespace halfweight::gpu {
namespace {

struct Arguments : grouped::Work {
  const Half* x;
  int columns;
};

template <typename K>
__global__ void __launch_bounds__(kTileThreads, kPortableBlocks) multiply(const Arguments args) {
  if (static_cast<int>(blockIdx.x) >= *args.routing.chunk_count) return;
  const Chunk chunk = args.routing.chunks[blockIdx.x];
  const int tile_row = (chunk.expert * args.expert_tile_rows) + static_cast<int>(blockIdx.y);
  const int first_tile = tile_row * args.matrix.tiles_per_row;
  const Half* const x = row_at(args.x, args.shares_x ? 0 : chunk.first_row, pitch_of(args.columns));
  const auto sums = portable::TileMultiplier<K>().multiply(
      args.matrix, first_tile, first_tile + args.matrix.tiles_per_row, x, chunk.rows, args.columns);

  const int strip_row = warp_index() * format::kStepSize;
  const int row = (static_cast<int>(blockIdx.y) * format::kTileRows) + strip_row;
  const int within = lane_index() / 4;
  const bool gates = inputs_of(args.epilogue.activation) == 2;
  portable::for_each_token(chunk.rows, [&](int token) {
    float values[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int stack_row = (tile_row * format::kTileRows) + strip_row + (8 * half) + within;
      values[half] =
          fmaf(lanes_total<1, 4>(sums.values[token][half]), K::kHasRowScales ? args.matrix.scales[stack_row] : 1,
               args.epilogue.bias != nullptr ? args.epilogue.bias[stack_row] : 0);
    }
    if (lane_index() % 4 != 0 || row >= args.pitch) return;
    Half* const out = row_at(args.epilogue.out, chunk.first_row + token, gates ? args.pitch / 2 : args.pitch) + within;
    if (gates) {
      out[row / 2] = narrow(gated(args.epilogue.activation, values[0], values[1]), K::kType);
    } else {
      out[row] = narrow(values[0], K::kType);
      if (row + 8 < args.pitch) out[row + 8] = narrow(values[1], K::kType);
    }
  });
}

}  // namespace

void launch_portable_grouped(const PackedMatrix& matrix, const GroupedProblem& problem, Stream stream) {
  const Arguments args{grouped::work_for(matrix, problem), problem.x, matrix.columns};
  const Grid grid{.blocks = dim3(problem.shape.most_chunks(), args.expert_tile_rows),
                  .threads = kTileThreads,
                  .shared_bytes = portable::shared_bytes_for(matrix)};
  with_codec(matrix,
             [&]<format::Codec C, DType T>() { launch<multiply<Decoding<C.mask, C.values, T>>>(grid, stream, args); });
}

}  // namespace halfweight::gpu
