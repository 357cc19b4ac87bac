// The norm that most steps of many tokens consist of, without the cases that slow norm/normalize.cuh down: it adds a
// GEMM's bfloat16 sums to the residual, and applies an RMSNorm. A block takes a token, and holds it in registers. A
// warp takes 128 consecutive channels at a time, which are one row of an FP8 GEMM's input, and lie in one band of the
// sums.
#include "backend/gpu/kernels/elementwise/rms_norm.h"

#include "backend/gpu/kernels/common/fp8_levels.cuh"
#include "backend/gpu/kernels/common/ptx/operand.cuh"
#include "backend/gpu/kernels/norm/normalize.cuh"

namespace halfweight::gpu {
namespace {

/// A thread's groups of four channels.
constexpr int kQuads = 4;
constexpr int kWarpChannels = 4 * kWarpSize;
constexpr int kMaxThreads = kMaxHiddenSize / 4 / kQuads;
static_assert(kWarpChannels == format::kTileColumns);

struct Arguments {
  NormArguments norm;
  fp8::Input rounded;
};

/// For values that are not negative, and so compare as integers.
__device__ float warp_largest(float value) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(value)));
}

template <DType T, bool Rounds>
__global__ void __launch_bounds__(kMaxThreads, 1) rms_norm(const __grid_constant__ Arguments arguments) {
  __shared__ float2 parts[kMaxThreads / kWarpSize];
  release_next_kernel();
  const NormArguments& args = arguments.norm;
  const auto token = static_cast<int>(blockIdx.x);
  const int lane = lane_index();
  const int first = warp_index() * kQuads * kWarpChannels;
  const int quads = min(kQuads, (args.hidden_size - first) / kWarpChannels);
  const std::size_t at = (std::size_t{blockIdx.x} * args.hidden_size) + first + (4 * lane);
  // Locating the sums takes divisions, so each lane does it for one quad.
  const Terms own = args.addend.terms(token, first + (min(lane % kQuads, quads - 1) * kWarpChannels));
  const int longest = __reduce_max_sync(kAllLanes, own.count);
  const Half* const sums = reinterpret_cast<const Half*>(args.addend.data) + (4 * lane);
  const auto offset = static_cast<u32>(own.first - args.addend.data);
  const auto for_each_quad = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (i < quads) visit(i, i * kWarpChannels);
    }
  };

  await_inputs();
  float4 values[kQuads] = {};
  for_each_quad(
      [&](int i, int step) { values[i] = load_result(reinterpret_cast<float4*>(args.residual + at + step)); });
#pragma unroll 1
  for (int done = 0; done < longest; done += 2) {
    uint2 loaded[2 * kQuads] = {};
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i) {
      const int term = done + (i % 2);
      const Half* const from = sums + (from_lane(offset, i / 2) + (term * args.addend.schedule.term_stride()));
      if (term < from_lane(own.count, i / 2) && i / 2 < quads)
        loaded[i] = load_result(reinterpret_cast<const uint2*>(from));
    }
#pragma unroll
    for (int i = (2 * kQuads) - 1; i >= 0; --i) values[i / 2] += widen_sums(loaded[i]);
  }

  float squares = 0;
  float largest = 0;
  for_each_quad([&](int i, int step) {
    float4& value = values[i];
    *reinterpret_cast<float4*>(args.residual + at + step) = value;
    squares += (value.x * value.x) + (value.y * value.y) + (value.z * value.z) + (value.w * value.w);
    value = value * __ldg(reinterpret_cast<const float4*>(args.weight + first + step) + lane);
    if (Rounds)
      largest = fmaxf(fmaxf(largest, fmaxf(fabsf(value.x), fabsf(value.y))), fmaxf(fabsf(value.z), fabsf(value.w)));
  });
  const float2 own_part{warp_total(squares), Rounds ? warp_largest(largest) : 0};
  if (lane == 0) parts[threadIdx.x / kWarpSize] = own_part;
  __syncthreads();
  const float2 part = lane < blockDim.x / kWarpSize ? parts[lane] : float2{};
  const float scale = norm_scale(warp_total(part.x) * channel_share(args), args.epsilon);

  if constexpr (!Rounds) {
    for_each_quad([&](int i, int step) {
      *reinterpret_cast<uint2*>(args.out + at + step) = pack_halves(values[i] * splat(scale), T);
    });
  } else {
    // Rounding keeps the order of values. If one of them is not finite, neither is `scale`.
    const float top = widen_pair<T>(pack_halves(warp_largest(part.y) * scale, 0, T)).x;
    const format::Fp8Scale rounding(format::Fp8Scale::magnitude(top));
    if (threadIdx.x == 0) arguments.rounded.scales[token] = __float_as_uint(rounding.value()) >> 16U;
    // Four lanes have 16 columns. A word of the input holds two of the first eight, and the same two of the last eight.
    const int word = (lane % 2 * 2) + (lane / 2 % 2);
    std::uint8_t* const to = arguments.rounded.levels + swizzled(token, lane / 4) + (4 * word);
    for_each_quad([&](int i, int /*step*/) {
      const uint2 pairs = pack_halves(values[i] * splat(scale), T);
      const u32 levels = quad_levels<T>(pairs.x, pairs.y, rounding.inverse());
      *reinterpret_cast<u32*>(to + fp8::Input::offset(gridDim.x, (first / kWarpChannels) + i, 0)) =
          permute(levels, from_partner(levels, 2), lane % 4 < 2 ? 0x5410 : 0x3276);
    });
  }
}

template <bool Rounds>
void launch_for(const Arguments& args, int tokens, Stream stream) {
  const Grid grid{.blocks = dim3(tokens),
                  .threads = ceil_div(args.norm.hidden_size, kQuads * kWarpChannels) * kWarpSize};
  if (args.norm.dtype == DType::kBFloat16) return launch<rms_norm<DType::kBFloat16, Rounds>>(grid, stream, args);
  launch<rms_norm<DType::kFloat16, Rounds>>(grid, stream, args);
}

}  // namespace

void launch_rms_norm(const NormArguments& args, int tokens, const fp8::Input& rounded, Stream stream) {
  (rounded.levels != nullptr ? launch_for<true> : launch_for<false>)({args, rounded}, tokens, stream);
}

}  // namespace halfweight::gpu
