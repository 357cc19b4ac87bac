// The end of a segment in the FP8 kernel. A warpgroup scales its totals, applies the bias and the activation if the
// GEMM has an epilogue, and transposes the result into boxes in shared memory. Bulk copies write those out while the
// next segment is multiplied.
#pragma once

#include "backend/gpu/kernels/fp8_gemm/ring.cuh"
#include "backend/gpu/kernels/gemm/activation.cuh"

namespace halfweight::gpu::fp8 {

inline constexpr int kBoxTokens = kTokenMultiple;

/// The outputs that a warpgroup makes from its row of tiles.
HALFWEIGHT_SHARED constexpr int box_columns(bool is_gated) { return format::kTileRows / (is_gated ? 2 : 1); }

/// Writes a warpgroup's results through its staging memory. A pair holds two tokens of one output. Unless they are
/// gated, a lane's pairs alternate between its two rows.
template <typename S>
class ResultWriter {
 public:
  __device__ ResultWriter(const Arguments& args, S& shared, int group, int strip)
      : args_(args), staging_(shared_address(shared.staging[group])), group_(group), strip_(strip) {}

  /// Waits until the last boxes have left the staging memory. Only the thread that stored them has any to wait for.
  __device__ void await_staging() const {
    await_box_reads();
    sync_group();
  }

  /// Writes as much as the staging memory holds, which must be free, and keeps the rest for `flush`.
  template <bool Gated>
  __device__ __forceinline__ void write(const u32* pairs, const Assignment& assignment) {
    constexpr int kColumns = box_columns(Gated);
    corner_ = has_whole_bands(args_.schedule)
                  ? int3{tile_row_of(assignment.band, group_) * kColumns, assignment.first_token, 0}
                  : int3{tile_row_of(0, group_) * kColumns, 0, assignment.partial};
    tokens_left_ = min(args_.tokens - assignment.first_token, +S::kTokens);
    write_round<Gated, Gated ? S::kTokens : kRoundTokens>(pairs);
#pragma unroll
    for (int i = 0; i < kRestTokens / 4; ++i) rest_[i] = Gated ? 0 : pairs[(kRoundTokens / 4) + i];
  }

  /// The later it is called, the less it waits for the first part to leave.
  __device__ __forceinline__ void flush() {
    if constexpr (kRestTokens > 0) {
      if (tokens_left_ <= 0) return;
      await_staging();
      write_round<false, kRestTokens>(rest_);
    }
  }

 private:
  /// What the staging memory holds of results that are not gated.
  static constexpr int kRoundTokens = kStagingBytes / (box_columns(false) * sizeof(Half));
  static constexpr int kRestTokens = S::kTokens - kRoundTokens;
  static_assert(kRestTokens >= 0 && kRestTokens <= kRoundTokens);

  __device__ void sync_group() const { sync_named(1 + group_, kWarpgroupSize); }

  template <bool Gated, int Tokens>
  __device__ __forceinline__ void write_round(const u32* pairs) {
    constexpr int kRowBytes = box_columns(Gated) * sizeof(Half);
    constexpr int kStoreTokens = Gated ? 32 : 16;
    const int lane = fresh_lane_index();
    const u32 to = staging_ + (Gated ? (lane * kRowBytes) + ((strip_ ^ (lane / 2 % 4)) * 16)
                                     : swizzled((lane / 16 * 8) + (lane % 8), (2 * strip_) + (lane / 8 % 2)));
#pragma unroll
    for (int token = 0; token < Tokens; token += kStoreTokens) {
      store_matrices_transposed(to + (token * kRowBytes), pairs + (token / kStoreTokens * 4));
    }
    fence_bulk_copies();
    sync_group();
    if (strip_ == 0 && lane == 0) {
#pragma unroll 1
      for (int token = 0; token < min(Tokens, tokens_left_); token += kBoxTokens) {
        store_box(args_.out, {corner_.x, corner_.y + token, corner_.z}, staging_ + (token * kRowBytes));
      }
    }
    sync_warp();
    corner_.y += Tokens;
    tokens_left_ -= Tokens;
  }

  const Arguments& args_;
  u32 staging_;
  int group_;
  int strip_;
  int3 corner_{};
  int tokens_left_ = 0;
  u32 rest_[std::max(kRestTokens / 4, 1)] = {};
};

/// `Arguments::epilogue` must have no bias or activation if it has no output.
template <typename S, bool HasScales>
class SegmentEpilogue {
  static constexpr int kTokens = S::kTokens;

 public:
  /// Starts to fetch the factors, so construct it before the sums are computed.
  __device__ __forceinline__ SegmentEpilogue(const Arguments& args, S& shared, const Assignment& assignment, int group,
                                             int strip)
      : args_(args), shared_(shared), assignment_(assignment), group_(group), strip_(strip) {
    const int lane = fresh_lane_index();
    Factors& factors = shared.factors[group];
    if (HasScales && strip == 0 && 8 * lane < kTokens) {
      copy_16(shared_address(factors.token_scales + (8 * lane)), args.x.scales + assignment.first_token + (8 * lane),
              16);
    }
    if (strip == 1 && 4 * lane < format::kTileRows) {
      const int row =
          (within_matrix(args.weights, tile_row_of(assignment.band, group)) * format::kTileRows) + (4 * lane);
      if (HasScales) copy_16(shared_address(factors.row_scales + (4 * lane)), args.weights.row_scales + row, 16);
      if (args.epilogue.bias != nullptr && row < args.weights.rows) {
        copy_16(shared_address(factors.bias + (4 * lane)), args.epilogue.bias + row, 16);
      } else {
        *reinterpret_cast<float4*>(factors.bias + (4 * lane)) = {};
      }
    }
    commit_copies();
  }

  template <typename Totals>
  __device__ __forceinline__ void deliver(const Totals& totals, ResultWriter<S>& writer) const {
    await_copies<0>();
    writer.await_staging();
    const int lane = fresh_lane_index();
    const Factors& factors = shared_.factors[group_];
    const int row = (strip_ * format::kStepSize) + (lane / 4);
    const float unit = args_.weights.has_group_scales() ? 1 : args_.weights.unit;
    const float scales[] = {factors.row_scales[row] * unit, factors.row_scales[row + 8] * unit};
    const float bias[] = {factors.bias[row], factors.bias[row + 8]};
    const auto scaled = [&](int i) {
      const float2 total = totals.pair(i);
      if (!HasScales) return float2{total.x + bias[i % 2], total.y + bias[i % 2]};
      const float2 tokens =
          widen_pair<DType::kBFloat16>(reinterpret_cast<const u32*>(factors.token_scales)[(i / 2 * 4) + (lane % 4)]);
      return float2{fmaf(total.x * scales[i % 2], tokens.x, bias[i % 2]),
                    fmaf(total.y * scales[i % 2], tokens.y, bias[i % 2])};
    };

    u32 pairs[kTokens / 4];
    const bool is_gated = with_gated_activation(args_.epilogue.activation, [&]<Activation A>() {
#pragma unroll
      for (int i = 0; i < kTokens / 8; ++i) {
        const float2 gate = scaled(2 * i);
        const float2 up = scaled((2 * i) + 1);
        pairs[i] = pack_halves(activate<A>(gate.x, up.x), activate<A>(gate.y, up.y), args_.weights.dtype);
      }
    });
    if (is_gated) return writer.template write<true>(pairs, assignment_);
    if (args_.epilogue.out == nullptr) {
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) pairs[i] = pack_halves(scaled(i).x, scaled(i).y, DType::kBFloat16);
    } else {
      const auto activated = [&](float sum) {
        return args_.epilogue.activation == Activation::kRelu ? rectified(sum) : sum;
      };
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        pairs[i] = pack_halves(activated(scaled(i).x), activated(scaled(i).y), args_.weights.dtype);
      }
    }
    writer.template write<false>(pairs, assignment_);
  }

 private:
  /// The special-function units limit a gated epilogue. A sigmoid takes them half as long by way of the hardware's
  /// tanh, which is good to 11 bits, and so far more exact than a sum of FP8 products.
  template <Activation A>
  static __device__ __forceinline__ float activate(float gate, float up) {
    if constexpr (HasScales && A != Activation::kClampedSwiGlu) {
      const float half = gate / 2;
      float tanh = A == Activation::kSwiGlu ? half : half * fmaf(kGeluCubic * gate, gate, kGeluLinear);
      asm("tanh.approx.f32 %0,%0;" : "+f"(tanh));
      return fmaf(half, tanh, half) * up;
    } else {
      return gated<A>(gate, up);
    }
  }

  const Arguments& args_;
  S& shared_;
  Assignment assignment_;
  int group_;
  int strip_;
};

}  // namespace halfweight::gpu::fp8
