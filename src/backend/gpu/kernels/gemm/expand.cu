// Expands packed tiles to plain 16-bit rows. A block takes a tile, and each warp a strip of it. The fragments pass
// through shared memory, so that whole rows are written at once.
#define HALFWEIGHT_PORTABLE

#include "backend/gpu/kernels/gemm/decoder.cuh"
#include "backend/gpu/kernels/gemm/flat_gemm.h"

namespace halfweight::gpu {
namespace {

constexpr int kPieceValues = sizeof(uint4) / sizeof(Half);
constexpr int kRowPieces = format::kTileColumns / kPieceValues;

struct Arguments {
  TileView matrix;
  int first_tile_row;
  int rows;
  int pitch;
  Half* out;
};

/// Applies a row's scale. That is exact for a 12-bit code, but rounds quantized levels.
template <DType T>
__device__ u32 scale_pair(u32 pair, float scale) {
  const float2 values = widen_pair<T>(pair);
  return pack_halves(values.x * scale, values.y * scale, T);
}

using PlainRow = uint4[kRowPieces + 1];  // The extra piece spreads rows over the banks.

/// Writes a decoded word into the strip's `rows`.
__device__ __forceinline__ void store_word(const DenseWord& a, int word, PlainRow* rows) {
#pragma unroll
  for (int i = 0; i < 4 * format::kStepsPerWord; ++i) {
    const int step = (word * format::kStepsPerWord) + (i / 4);
    const int column = (step * format::kStepSize) + format::element_column(lane_index(), i % 4 * 2);
    reinterpret_cast<u32*>(rows[format::element_row(lane_index(), i % 4 * 2)])[column / 2] = a[i / 4][i % 4];
  }
}

template <int Operands>
__device__ __forceinline__ void store_word(const SparseWord<Operands>& a, int word, PlainRow* rows) {
  u64 groups[4 * kSparseSteps] = {};
  for_each_pair(a, word, [&](int pair, u32 slots, int column, u32 positions) {
    groups[pair] |= (u64{slots & 0xFFFFU} << (positions % 4 * 16)) | (u64{slots >> 16U} << (positions / 4 * 16));
    reinterpret_cast<u64*>(rows[format::element_row(lane_index(), pair % 4 * 2)])[column / format::kGroupSize] =
        groups[pair];
  });
}

template <typename K>
__global__ void __launch_bounds__(kTileThreads) expand(const Arguments args) {
  extern __shared__ uint4 tile[];
  using Decoder = typename K::Decoder;
  __shared__ PlainRow plain[format::kTileRows];
  __shared__ StripScratch<Decoder> scratch[format::kStrips];
  const int tile_row = args.first_tile_row + static_cast<int>(blockIdx.y);
  const u32* starts = args.matrix.starts + (tile_row * args.matrix.tiles_per_row) + blockIdx.x;
  copy_tile(tile, args.matrix, starts[0], starts[1]);
  const int strip = warp_index();
  const int lane = lane_index();
  const int strip_row = strip * format::kStepSize;
  float scales[2] = {};
  if constexpr (K::kHasRowScales) {
    const float* first = args.matrix.scales + (tile_row * format::kTileRows) + strip_row + (lane / 4);
    scales[0] = first[0], scales[1] = first[8];
  }
  __syncthreads();

  const Decoder decoder(shared_address(tile), strip, Decoder::prepare(shared_address(scratch[strip])),
                        args.matrix.group_layout);
#pragma unroll
  for (int word = 0; word < format::kWords; ++word) {
    typename Decoder::Word a;
    decoder.decode(word, a);
    if constexpr (K::kHasRowScales) {
#pragma unroll
      for (int i = 0; i < 4 * format::kStepsPerWord; ++i)
        a[i / 4][i % 4] = scale_pair<K::kType>(a[i / 4][i % 4], scales[i % 2]);
    }
    store_word(a, word, plain + strip_row);
  }
  sync_warp();

  await_inputs();  // The previous GEMM may still be reading `out`.
  const int column = (static_cast<int>(blockIdx.x) * format::kTileColumns) + (lane % kRowPieces * kPieceValues);
#pragma unroll
  for (int i = 0; i < format::kStepSize; i += kWarpSize / kRowPieces) {
    const int within = strip_row + i + (lane / kRowPieces);
    const int row = (static_cast<int>(blockIdx.y) * format::kTileRows) + within;
    if (row < args.rows && column < args.pitch) {
      *reinterpret_cast<uint4*>(row_at(args.out, row, args.pitch) + column) = plain[within][lane % kRowPieces];
    }
  }
}

}  // namespace

void launch_expand(const PackedMatrix& matrix, int first_row, int rows, Half* out, Stream stream) {
  const Arguments args{.matrix = matrix.view(),
                       .first_tile_row = first_row / format::kTileRows,
                       .rows = rows,
                       .pitch = pitch_of(matrix.columns),
                       .out = out};
  const Grid grid{.blocks = dim3(args.matrix.tiles_per_row, ceil_div(rows, format::kTileRows)),
                  .threads = kTileThreads,
                  .shared_bytes = static_cast<std::size_t>(matrix.largest_tile) + format::kTileOverread};
  with_codec(matrix, [&]<format::Codec C, DType T>() {
    // The other codecs only move bits, so one kernel serves both types.
    launch<expand<Decoding<C.mask, C.values, is_quantized(C) ? T : DType::kBFloat16>>>(grid, stream, args);
  });
}

}  // namespace halfweight::gpu
