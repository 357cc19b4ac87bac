// The end of a segment in the FP8 kernel. A warpgroup scales its totals, applies the bias and the activation if the
// GEMM has an epilogue, and transposes the result into boxes in shared memory. Bulk copies write those out while the
// next segment is multiplied.
#pragma once

#include "backend/gpu/kernels/fp8_gemm/sums.cuh"
#include "backend/gpu/kernels/gemm/activation.cuh"

namespace halfweight::gpu::fp8 {

inline constexpr int kBoxTokens = kTokenMultiple;

/// The outputs that a warpgroup makes from its row of tiles.
HALFWEIGHT_SHARED constexpr int box_columns(bool is_gated) { return format::kTileRows / (is_gated ? 2 : 1); }

/// `Arguments::epilogue` must be empty, with no bias or activation, if it has no output.
template <int Tokens>
class SegmentEpilogue {
 public:
  /// Starts to fetch the factors, so construct it before the sums are computed.
  __device__ __forceinline__ SegmentEpilogue(const Arguments& args, Shared<Tokens>& shared, const Segment& segment,
                                             int warp)
      : args_(args),
        shared_(shared),
        segment_(segment),
        group_(warp / format::kStrips),
        strip_(warp % format::kStrips) {
    const int lane = fresh_lane_index();
    Factors& factors = shared.factors[group_];
    const int row = (within_matrix(args.weights, tile_row_of(segment.band, group_)) * format::kTileRows) + (4 * lane);
    if (strip_ == 0 && 8 * lane < Tokens) {
      copy_16(shared_address(factors.token_scales + (8 * lane)), args.x.scales + (segment.chunk * Tokens) + (8 * lane),
              16);
    }
    if (strip_ == 1 && 4 * lane < format::kTileRows) {
      const float* const scales = args.weights.row_scales + row;
      const bool has_bias = args.epilogue.bias != nullptr && row < args.weights.rows;
      copy_16(shared_address(factors.row_scales + (4 * lane)), scales, 16);
      copy_16(shared_address(factors.bias + (4 * lane)), has_bias ? args.epilogue.bias + row : scales,
              has_bias ? 16 : 0);
    }
    commit_copies();
  }

  __device__ __forceinline__ void deliver(const Totals<Tokens>& totals) const {
    await_copies<0>();
    await_staging();
    const int lane = fresh_lane_index();
    const Factors& factors = shared_.factors[group_];
    const int row = (strip_ * format::kStepSize) + (lane / 4);
    const float unit = args_.weights.has_group_scales() ? 1 : args_.weights.unit;
    const float scales[] = {factors.row_scales[row] * unit, factors.row_scales[row + 8] * unit};
    const float bias[] = {factors.bias[row], factors.bias[row + 8]};
    const auto scaled = [&](int i) {
      const float2 tokens =
          widen_pair<DType::kBFloat16>(reinterpret_cast<const u32*>(factors.token_scales)[(i / 2 * 4) + (lane % 4)]);
      const float2 total = totals.pair(i);
      return float2{fmaf(total.x * scales[i % 2], tokens.x, bias[i % 2]),
                    fmaf(total.y * scales[i % 2], tokens.y, bias[i % 2])};
    };

    u32 pairs[Tokens / 4];
    const bool is_gated = with_gated_activation(args_.epilogue.activation, [&]<Activation A>() {
#pragma unroll
      for (int i = 0; i < Tokens / 8; ++i) {
        const float2 gate = scaled(2 * i);
        const float2 up = scaled((2 * i) + 1);
        pairs[i] = pack_halves(gated<A>(gate.x, up.x), gated<A>(gate.y, up.y), args_.weights.dtype);
      }
    });
    if (is_gated) return write<true>(pairs, lane);
    if (args_.epilogue.out == nullptr) {
#pragma unroll
      for (int i = 0; i < Tokens / 4; ++i) pairs[i] = pack_halves(scaled(i).x, scaled(i).y, DType::kBFloat16);
    } else {
      const auto activated = [&](float sum) {
        return args_.epilogue.activation == Activation::kRelu ? rectified(sum) : sum;
      };
#pragma unroll
      for (int i = 0; i < Tokens / 4; ++i) {
        pairs[i] = pack_halves(activated(scaled(i).x), activated(scaled(i).y), args_.weights.dtype);
      }
    }
    write<false>(pairs, lane);
  }

 private:
  __device__ void sync_group() const { sync_named(1 + group_, kWarpgroupSize); }

  /// Waits until the last boxes have left the staging memory. Only the thread that stored them has any to wait for.
  __device__ void await_staging() const {
    await_box_reads();
    sync_group();
  }

  /// A pair holds two tokens of one output. Unless `Gated`, a lane's pairs alternate between its two rows.
  template <bool Gated>
  __device__ __forceinline__ void write(const u32* pairs, int lane) const {
    constexpr int kRowBytes = box_columns(Gated) * sizeof(Half);
    constexpr int kRoundTokens = kStagingBytes / kRowBytes;
    constexpr int kStoreTokens = Gated ? 32 : 16;
    const u32 staging = shared_address(shared_.staging[group_]);
    const u32 to = staging + (Gated ? (lane * kRowBytes) + ((strip_ ^ (lane / 2 % 4)) * 16)
                                    : swizzled((lane / 16 * 8) + (lane % 8), (2 * strip_) + (lane / 8 % 2)));
    const int first_token = segment_.chunk * Tokens;
    const int3 corner = has_whole_bands(args_.schedule)
                            ? int3{tile_row_of(segment_.band, group_) * box_columns(Gated), first_token, 0}
                            : int3{tile_row_of(0, group_) * box_columns(Gated), 0,
                                   args_.schedule.partial_index(segment_.chunk, segment_.split, segment_.band)};
#pragma unroll
    for (int first = 0; first < Tokens; first += kRoundTokens) {
      const int tokens = min(kRoundTokens, Tokens - first);
      if (first > 0) await_staging();
#pragma unroll
      for (int token = 0; token < tokens; token += kStoreTokens) {
        store_matrices_transposed(to + (token * kRowBytes), pairs + ((first + token) / kStoreTokens * 4));
      }
      fence_bulk_copies();
      sync_group();
      if (strip_ == 0 && lane == 0) {
#pragma unroll 1
        for (int token = 0; token < min(tokens, args_.tokens - first_token - first); token += kBoxTokens) {
          store_box(args_.out, {corner.x, corner.y + first + token, corner.z}, staging + (token * kRowBytes));
        }
      }
      sync_warp();
    }
  }

  const Arguments& args_;
  Shared<Tokens>& shared_;
  Segment segment_;
  int group_;
  int strip_;
};

}  // namespace halfweight::gpu::fp8
