// Expands packed tiles to plain 16-bit rows, or prepares them for FP8 GEMMs. A block takes a tile, and each warp a
// strip of it. The decoded weights pass through shared memory as plain rows, whatever their codec and destination.
#define HALFWEIGHT_PORTABLE

#include "backend/gpu/kernels/gemm/expand.h"

#include "backend/gpu/kernels/common/fp8_levels.cuh"
#include "backend/gpu/kernels/common/pieces.h"
#include "backend/gpu/kernels/gemm/decoder.cuh"
#include "backend/gpu/kernels/gemm/flat_gemm.h"

namespace halfweight::gpu {
namespace {

constexpr int kRowPieces = format::kTileColumns / kPieceValues;

struct Arguments {
  TileView matrix;
  DType dtype;
  int columns;
  int first_tile_row;
  int rows;
  /// Exactly one of the three destinations is set.
  Half* plain;
  u32* largest;
  std::uint8_t* fp8_tiles;
  const float* fp8_scales;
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

// Each of these takes the `rows` of the warp's strip, whose first has the index `first_row` in the destination.

__device__ __forceinline__ void write_plain(const Arguments& args, const PlainRow* rows, int first_row) {
  const int lane = lane_index();
  const int pitch = pitch_of(args.columns);
  const int column = (static_cast<int>(blockIdx.x) * format::kTileColumns) + (lane % kRowPieces * kPieceValues);
  await_inputs();  // The previous GEMM may still be reading the destination.
#pragma unroll
  for (int i = 0; i < format::kStepSize; i += kWarpSize / kRowPieces) {
    const int row = i + (lane / kRowPieces);
    if (first_row + row < args.rows && column < pitch) {
      *reinterpret_cast<uint4*>(row_at(args.plain, first_row + row, pitch) + column) = rows[row][lane % kRowPieces];
    }
  }
}

#if __CUDA_ARCH__ >= 900  // No earlier GPU runs FP8 GEMMs.
/// Two lanes share a row.
__device__ __forceinline__ void raise_largest(const Arguments& args, const PlainRow* rows, int first_row) {
  const int row = lane_index() / 2;
  const int columns = min(args.columns - (static_cast<int>(blockIdx.x) * format::kTileColumns), format::kTileColumns);
  u32 largest = 0;
  for (int column = lane_index() % 2; column < columns; column += 2) {
    largest = max(largest, u32{format::magnitude_of(reinterpret_cast<const Half*>(rows[row])[column])});
  }
  await_inputs();
  atomicMax(args.largest + first_row + row, __float_as_uint(widen_half(largest, args.dtype)));
}

template <DType T>
__device__ __forceinline__ void write_fp8_tile(const Arguments& args, const PlainRow* rows, int first_row) {
  constexpr auto kType = format::LevelType::kFp8;
  constexpr int kLoads = format::kSteps / format::levels_per_half(kType);
  const int lane = lane_index();
  const float* const scales = args.fp8_scales + first_row + (lane / 4);
  const float inverses[] = {1 / scales[0], 1 / scales[8]};
  u32 words[4 * kLoads];
#pragma unroll
  for (int step = 0; step < format::kSteps; ++step) {
    const auto levels = [&](int half) {
      const u32* const pairs = reinterpret_cast<const u32*>(rows[(lane / 4) + (8 * half)]) + (8 * step) + (lane % 4);
      return quad_levels<T>(pairs[0], pairs[4], inverses[half]);
    };
    // In a tile, the bytes of the lane's two rows alternate.
    words[2 * step] = permute(levels(0), levels(1), 0x5140);
    words[(2 * step) + 1] = permute(levels(0), levels(1), 0x7362);
  }
  std::uint8_t* const tile =
      row_at(args.fp8_tiles, (blockIdx.y * gridDim.x) + blockIdx.x, format::grouped_tile_bytes(kType, {}));
  await_inputs();  // The previous GEMM may still be reading the destination.
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    *reinterpret_cast<uint4*>(tile + format::levels_at(kType, warp_index(), i, lane)) = {
        words[4 * i], words[(4 * i) + 1], words[(4 * i) + 2], words[(4 * i) + 3]};
  }
}
#endif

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
      for_each_register(a, [&](u32& pair, int half) { pair = scale_pair<K::kType>(pair, scales[half]); });
    }
    store_word(a, word, plain + strip_row);
  }
  sync_warp();

  const PlainRow* const rows = plain + strip_row;
  const int first_row = (static_cast<int>(blockIdx.y) * format::kTileRows) + strip_row;
  if (args.plain != nullptr) return write_plain(args, rows, first_row);
#if __CUDA_ARCH__ >= 900
  if (args.largest != nullptr) return raise_largest(args, rows, first_row);
  if (args.dtype == DType::kBFloat16) return write_fp8_tile<DType::kBFloat16>(args, rows, first_row);
  write_fp8_tile<DType::kFloat16>(args, rows, first_row);
#endif
}

/// Fills in what `args` say of the matrix.
void launch_for(const PackedMatrix& matrix, Arguments args, Stream stream) {
  args.matrix = matrix.view(), args.dtype = matrix.dtype, args.columns = matrix.columns;
  const Grid grid{.blocks = dim3(args.matrix.tiles_per_row, ceil_div(args.rows, format::kTileRows)),
                  .threads = kTileThreads,
                  .shared_bytes = static_cast<std::size_t>(matrix.largest_tile) + format::kTileOverread};
  with_codec(matrix, [&]<format::Codec C, DType T>() {
    // The other codecs only move bits, so one kernel serves both types.
    launch<expand<Decoding<C.mask, C.values, is_quantized(C) ? T : DType::kBFloat16>>>(grid, stream, args);
  });
}

}  // namespace

void launch_expand(const PackedMatrix& matrix, int first_row, int rows, Half* out, Stream stream) {
  launch_for(matrix, {.first_tile_row = first_row / format::kTileRows, .rows = rows, .plain = out}, stream);
}

void launch_largest_weights(const PackedMatrix& matrix, std::uint32_t* largest, Stream stream) {
  launch_for(matrix, {.rows = matrix.rows, .largest = largest}, stream);
}

void launch_expand_to_fp8(const PackedMatrix& matrix, const float* row_scales, std::uint8_t* tiles, Stream stream) {
  launch_for(matrix, {.rows = matrix.rows, .fp8_tiles = tiles, .fp8_scales = row_scales}, stream);
}

}  // namespace halfweight::gpu
