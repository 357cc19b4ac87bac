// Rounds a GEMM's input to FP8. A block takes a token. Its 16-bit values wait in shared memory until their largest is
// known, so they cross global memory once, or not at all if a norm makes them.
#include "backend/gpu/kernels/common/fp8_levels.cuh"
#include "backend/gpu/kernels/common/pieces.h"
#include "backend/gpu/kernels/common/ptx/operand.cuh"
#include "backend/gpu/kernels/fp8_gemm/fp8_gemm.h"
#include "backend/gpu/kernels/norm/normalize.cuh"

namespace halfweight::gpu::fp8 {

/// The values of the block's token.
extern __shared__ uint4 row[];

namespace {

constexpr int kTilePieces = format::kTileColumns / kPieceValues;
constexpr int kMaxThreads = 512;

/// The pieces of a token's values, padded to whole tiles.
HALFWEIGHT_SHARED constexpr int pieces_of(int columns) { return ceil_div(columns, format::kTileColumns) * kTilePieces; }

/// Rounds `row`, which must be complete for all threads.
template <DType T>
__device__ __forceinline__ void round_row(int pieces, const Input& out) {
  __shared__ u32 warp_largest[kMaxThreads / kWarpSize];
  const auto token = static_cast<int>(blockIdx.x);
  // Without their signs, 16-bit values compare as integers.
  u32 halves = 0;
  for (u32 i = threadIdx.x; i < pieces; i += blockDim.x) {
    const uint4 piece = row[i];
    for (const u32 pair : {piece.x, piece.y, piece.z, piece.w}) halves = __vmaxu2(halves, pair & 0x7FFF7FFFU);
  }
  const float largest = widen_half(max(halves & 0xFFFFU, halves >> 16U), T);
  const u32 of_warp = __reduce_max_sync(kAllLanes, format::Fp8Scale::magnitude(largest));
  if (lane_index() == 0) warp_largest[threadIdx.x / kWarpSize] = of_warp;
  __syncthreads();
  const format::Fp8Scale scale(
      __reduce_max_sync(kAllLanes, lane_index() < blockDim.x / kWarpSize ? warp_largest[lane_index()] : 0));
  if (threadIdx.x == 0) out.scales[token] = __float_as_uint(scale.value()) >> 16U;

  const auto levels = [&](u32 low, u32 high) { return quad_levels<T>(low, high, scale.inverse()); };
  for (u32 i = threadIdx.x; i < pieces / 2; i += blockDim.x) {
    constexpr int kLevelPieces = kTilePieces / 2;
    const uint4 low = row[2 * i];
    const uint4 high = row[(2 * i) + 1];
    std::uint8_t* const to =
        out.levels + Input::offset(gridDim.x, i / kLevelPieces, 0) + swizzled(token, i % kLevelPieces);
    *reinterpret_cast<uint4*>(to) = {levels(low.x, high.x), levels(low.y, high.y), levels(low.z, high.z),
                                     levels(low.w, high.w)};
  }
}

__device__ __forceinline__ void round_row(int columns, DType dtype, const Input& out) {
  __syncthreads();
  if (dtype == DType::kBFloat16) return round_row<DType::kBFloat16>(pieces_of(columns), out);
  round_row<DType::kFloat16>(pieces_of(columns), out);
}

struct QuantizeArguments {
  const Half* x;
  int columns;
  DType dtype;
  Input out;
};

__global__ void __launch_bounds__(kMaxThreads) quantize(const QuantizeArguments args) {
  release_next_kernel();
  const Half* const x = row_at(args.x, blockIdx.x, pitch_of(args.columns));
  await_inputs();
  for (u32 i = threadIdx.x; i < pieces_of(args.columns); i += blockDim.x) {
    const int column = min(static_cast<int>(i) * kPieceValues, args.columns);
    const int values = min(args.columns - column, kPieceValues);
    copy_16(shared_address(row + i), values > 0 ? x + column : x, values * sizeof(Half));
  }
  commit_copies();
  await_copies<0>();
  round_row(args.columns, args.dtype, args.out);
}

struct QuantizedNormArguments {
  NormArguments norm;
  Input out;
};

/// For the norms that elementwise/rms_norm.h leaves out. With few quads a thread, the registers allow two blocks on an
/// SM, so that one loads while the other computes.
template <int Quads>
__global__ void __launch_bounds__(kMaxThreads, Quads <= 2 ? 2 : 1)
    norm_and_quantize(const QuantizedNormArguments args) {
  __shared__ BlockSums sums;
  release_next_kernel();
  const auto token = static_cast<int>(blockIdx.x);
  const int pitch = pitch_of(args.norm.hidden_size);
  if (const u32 padding = (pitch / kPieceValues) + threadIdx.x; padding < pieces_of(pitch)) row[padding] = {};
  NormArguments norm = args.norm;
  norm.out = row_at(reinterpret_cast<Half*>(row), -token, pitch);  // This token's row of it is `row`.
  normalize<false, Quads>(norm, token, 4 * static_cast<int>(threadIdx.x), sums, [] { await_inputs(); });
  round_row(pitch, norm.dtype, args.out);
}

/// A thread takes about `values` values of the token.
Grid grid_for(int tokens, int columns, int values) {
  return {.blocks = dim3(tokens),
          .threads = std::min(round_up(ceil_div(pitch_of(columns), values), kWarpSize), kMaxThreads),
          .shared_bytes = pieces_of(columns) * sizeof(uint4)};
}

template <int Quads = 2>
void launch_norm_from(const QuantizedNormArguments& args, int tokens, Stream stream) {
  if constexpr (4 * Quads * kMaxThreads < kMaxHiddenSize) {
    if (4 * Quads * kMaxThreads < args.norm.hidden_size) return launch_norm_from<2 * Quads>(args, tokens, stream);
  }
  launch<norm_and_quantize<Quads>>(grid_for(tokens, args.norm.hidden_size, 4 * Quads), stream, args);
}

}  // namespace

void launch_quantize(const Half* x, int tokens, int columns, DType dtype, const Input& out, Stream stream) {
  launch<quantize>(grid_for(tokens, columns, 4 * kPieceValues), stream, QuantizeArguments{x, columns, dtype, out});
}

void launch_norm(const NormArguments& args, int tokens, const Input& out, Stream stream) {
  launch_norm_from({args, out}, tokens, stream);
}

}  // namespace halfweight::gpu::fp8
