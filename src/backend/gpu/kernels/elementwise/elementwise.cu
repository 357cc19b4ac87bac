// Kernels with no reduction across threads. A thread takes four outputs of one token, or one column of a gather.
#define HALFWEIGHT_PORTABLE

#include "backend/gpu/kernels/common/clock.cuh"
#include "backend/gpu/kernels/common/pieces.h"
#include "backend/gpu/kernels/elementwise/elementwise.h"
#include "backend/gpu/kernels/gemm/activation.cuh"
#include "backend/gpu/kernels/gemm/reduce.cuh"

namespace halfweight::gpu {
namespace {

constexpr int kThreads = 128;
// The loads in flight for an output. The tall matrices whose GEMMs end here have up to three partial sums.
constexpr int kDepth = 3;

struct Arguments {
  PartialSums partials;
  int pitch;
  Activation activation;
  DType dtype;
  Half* halves;
  float* floats;
  float cap;
};

/// An infinite value becomes NaN, so that the overflow is still reported.
__device__ float capped(float value, float cap) { return (cap * tanhf(value / cap)) + (0 * value); }

template <bool Gated>
__global__ void __launch_bounds__(kThreads, 1) sum_partials(const Arguments args) {
  release_next_kernel();
  const auto token = static_cast<int>(blockIdx.y);
  const auto row = static_cast<int>(4 * ((blockIdx.x * kThreads) + threadIdx.x));
  if (row >= args.pitch) return;
  Reduction<float4, Gated ? 2 : 1, Gated ? kDepth : 2 * kDepth> sums;
  sums.locate(0, args.partials, token, Gated ? gate_row(row) : row);
  if constexpr (Gated) sums.locate(1, args.partials, token, gate_row(row) + kGatedRows);

  await_inputs();
  sums.add_up(args.partials);
  float4 value = sums[0];
  if constexpr (Gated) {
    const float4 up = sums[1];
    with_gated_activation(args.activation, [&]<Activation A>() {
      value = {gated<A>(value.x, up.x), gated<A>(value.y, up.y), gated<A>(value.z, up.z), gated<A>(value.w, up.w)};
    });
  } else if (args.activation == Activation::kRelu) {
    value = {rectified(value.x), rectified(value.y), rectified(value.z), rectified(value.w)};
  }
  if (args.halves != nullptr) {
    *reinterpret_cast<uint2*>(row_at(args.halves, token, args.pitch) + row) = pack_halves(value, args.dtype);
  } else {
    if (args.cap != 0)
      value = {capped(value.x, args.cap), capped(value.y, args.cap), capped(value.z, args.cap),
               capped(value.w, args.cap)};
    *reinterpret_cast<float4*>(row_at(args.floats, token, args.pitch) + row) = value;
  }
}

template <bool Gated>
void launch_sum_partials(const Arguments& args, int tokens, Stream stream) {
  launch<sum_partials<Gated>>({.blocks = dim3(ceil_div(args.pitch, 4 * kThreads), tokens), .threads = kThreads}, stream,
                              args);
}

constexpr int kGatedPieces = 2;

/// The usual end of an expanded GEMM: a gated activation in bfloat16, of whole sums without a bias. Memory limits it,
/// so it has wider accesses than `sum_partials`. A thread writes `kGatedPieces` pieces.
__global__ void __launch_bounds__(kThreads) gate_pieces(const Arguments args) {
  static_assert(kGatedRows == kPieceValues);
  release_next_kernel();
  const int pieces = args.pitch / kPieceValues;
  const auto piece_of = [](int i) {
    return static_cast<int>((((blockIdx.x * kGatedPieces) + i) * kThreads) + threadIdx.x);
  };
  const uint4* const sums = row_at(reinterpret_cast<const uint4*>(args.partials.data), blockIdx.y, 2 * pieces);
  await_inputs();
  uint4 loaded[kGatedPieces][2];
#pragma unroll
  for (int i = 0; i < 2 * kGatedPieces; ++i) {
    loaded[i / 2][i % 2] = load_result(sums + (2 * min(piece_of(i / 2), pieces - 1)) + (i % 2));
  }
  with_gated_activation(args.activation, [&]<Activation A>() {
    const auto pair = [](u32 gates, u32 ups) {
      const float2 gate = widen_pair<DType::kBFloat16>(gates);
      const float2 up = widen_pair<DType::kBFloat16>(ups);
      return pack_halves(gated<A>(gate.x, up.x), gated<A>(gate.y, up.y), DType::kBFloat16);
    };
#pragma unroll
    for (int i = 0; i < kGatedPieces; ++i) {
      const uint4 gates = loaded[i][0];
      const uint4 ups = loaded[i][1];
      if (piece_of(i) >= pieces) break;
      row_at(reinterpret_cast<uint4*>(args.halves), blockIdx.y, pieces)[piece_of(i)] = {
          pair(gates.x, ups.x), pair(gates.y, ups.y), pair(gates.z, ups.z), pair(gates.w, ups.w)};
    }
  });
}

__global__ void __launch_bounds__(kThreads) gather(const GatherArguments args) {
  const auto column = static_cast<int>((blockIdx.x * kThreads) + threadIdx.x);
  if (column >= args.columns) return;
  await_inputs();
  const int row =
      args.samples != nullptr ? args.samples[blockIdx.y].row : token_id(args.rows[blockIdx.y], args.last_drawn);
  const int pitch = pitch_of(args.columns);
  row_at(args.out, blockIdx.y, pitch)[column] = row_at(args.table, row, pitch)[column];
}

constexpr int kReorderThreads = 512;

/// A thread writes eight columns of one token. The token's row passes through shared memory, a part at a time, since
/// scattered loads of two bytes would each cost L2 a whole sector.
__global__ void __launch_bounds__(kReorderThreads) reorder(const ReorderArguments args) {
  constexpr int kPartPieces = 2048;
  __shared__ uint4 part[kPartPieces];
  release_next_kernel();
  const int pitch = pitch_of(args.columns);
  const int first = static_cast<int>((blockIdx.x * kReorderThreads) + threadIdx.x) * kPieceValues;
  int sources[kPieceValues];
#pragma unroll
  for (int i = 0; i < kPieceValues; ++i) sources[i] = first + i < args.columns ? args.order[first + i] : -1;

  await_inputs();
  const auto* const row = reinterpret_cast<const uint4*>(row_at(args.x, blockIdx.y, pitch));
  u32 pairs[kPieceValues / 2] = {};
  for (int start = 0; start < pitch / kPieceValues; start += kPartPieces) {
    const int pieces = min(kPartPieces, (pitch / kPieceValues) - start);
    for (auto i = static_cast<int>(threadIdx.x); i < pieces; i += kReorderThreads)
      part[i] = load_result(row + start + i);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPieceValues; ++i) {
      const int within = sources[i] - (start * kPieceValues);
      if (within < 0 || within >= pieces * kPieceValues) continue;
      pairs[i / 2] |= u32{reinterpret_cast<const Half*>(part)[within]} << (i % 2 * 16);
    }
    __syncthreads();
  }
  if (first >= pitch) return;
  *reinterpret_cast<uint4*>(row_at(args.out, blockIdx.y, pitch) + first) = {pairs[0], pairs[1], pairs[2], pairs[3]};
}

__global__ void note_time(u64* to) {
  await_inputs();
  stamp(to);
}

}  // namespace

void launch_activation(const PartialSums& partials, Activation activation, int tokens, DType dtype, Half* out,
                       Stream stream) {
  const bool gated = inputs_of(activation) == 2;
  const Arguments args{.partials = partials,
                       .pitch = gated ? partials.pitch / 2 : partials.pitch,
                       .activation = activation,
                       .dtype = dtype,
                       .halves = out};
  const bool is_plain = partials.schedule == StreamK{.sum_type = DType::kBFloat16} && partials.bias == nullptr;
  if (gated && is_plain && dtype == DType::kBFloat16) {
    const dim3 blocks(ceil_div(args.pitch, kGatedPieces * kPieceValues * kThreads), tokens);
    return launch<gate_pieces>({.blocks = blocks, .threads = kThreads}, stream, args);
  }
  (gated ? launch_sum_partials<true> : launch_sum_partials<false>)(args, tokens, stream);
}

void launch_sum(const PartialSums& partials, int tokens, float* out, Stream stream, float cap) {
  launch_sum_partials<false>(
      {.partials = partials, .pitch = partials.pitch, .activation = Activation::kNone, .floats = out, .cap = cap},
      tokens, stream);
}

void launch_gather(const GatherArguments& args, int count, Stream stream) {
  launch<gather>({.blocks = dim3(ceil_div(args.columns, kThreads), count), .threads = kThreads}, stream, args);
}

void launch_reorder(const ReorderArguments& args, int tokens, Stream stream) {
  const dim3 blocks(ceil_div(args.columns, kPieceValues * kReorderThreads), tokens);
  launch<reorder>({.blocks = blocks, .threads = kReorderThreads}, stream, args);
}

void launch_stamp(std::uint64_t* to, Stream stream) { launch<note_time>({.blocks = 1, .threads = 1}, stream, to); }

}  // namespace halfweight::gpu
