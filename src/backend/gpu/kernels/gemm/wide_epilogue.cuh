// What a consumer warp of the wide kernel does with its sums for one band. As in flat_epilogue.cuh, it leaves them as
// partial sums, or the split that starts the band collects them through mailboxes and applies the fused epilogue.
//
// Sums leave the block as `StreamK::sum_type` says. Rounding each of an output's partial sums to bfloat16 adds about as
// much error as rounding their total once. 16-bit results replace the x in the two boxes of the segment's last
// item, from where bulk copies write them out while the next segment is multiplied.
#pragma once

#include "backend/gpu/kernels/common/ptx/box_store.cuh"
#include "backend/gpu/kernels/gemm/activation.cuh"
#include "backend/gpu/kernels/gemm/wide_ring.cuh"
#include "backend/gpu/kernels/sync/mailbox.cuh"

namespace halfweight::gpu::wide {

/// A thread's sums, in the order of accumulators.cuh.
template <int N>
using Values = float[N / 2];

/// Results are staged this many tokens at a time, so a box has room for a multiple of it.
inline constexpr int kStagedTokens = 32;

template <typename D, int N>
class BandEpilogue {
  using Values = wide::Values<N>;

 public:
  /// Fetches the rows' scales, so construct it before the sums are computed. `warp` counts within the block.
  __device__ __forceinline__ BandEpilogue(const Arguments& args, int band, int warp)
      : args_(args), band_(band), warp_(warp) {
    if constexpr (D::kHasRowScales) {
      const float* scales = args.matrix.scales + (own_tile_row(args, band, group()) * format::kTileRows) + lane_row();
      scales_[0] = scales[0], scales_[1] = scales[8];
    }
  }

  /// `boxes` are those of the segment's last item. Gated results of both warpgroups go into the second.
  __device__ __forceinline__ void deliver(Values& values, bool starts_band, uint2 boxes) {
    lane_ = fresh_lane_index();
    const Epilogue& epilogue = args_.epilogue;
    if constexpr (D::kHasRowScales) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) values[i] *= scales_[i / 2 % 2];
    }

    if (epilogue.out == nullptr) {
      if (!rounds()) return write_floats(values);
    } else {
      if (!starts_band) return rounds() ? send_sums<true>(values) : send_sums<false>(values);
      if (epilogue.bias != nullptr) add_bias(values);
      rounds() ? receive_sums<true>(values) : receive_sums<false>(values);
      const auto stage_gated = [&]<Activation A>() {
        stage<1>(boxes.y, warp_, [&](int i) { return gated<A>(values[i], values[i + 2]); });
      };
      if (with_gated_activation(epilogue.activation, stage_gated)) return;
      if (epilogue.activation == Activation::kRelu) {
#pragma unroll
        for (float& value : values) value = rectified(value);
      }
    }
    stage<2>(group() == 0 ? boxes.x : boxes.y, 2 * (warp_ % format::kStrips), [&](int i) { return values[i]; });
  }

 private:
  static constexpr int kValues = sizeof(Values) / sizeof(float);
  static constexpr int kClusterThreads = kWideTile.groups * kWarpgroupSize;
  /// A message is 16 bytes of one thread's sums, for `2 * kMessageValues` tokens.
  template <bool Rounded>
  static constexpr int kMessageValues = Rounded ? 8 : 4;

  __device__ bool rounds() const { return D::kType == DType::kBFloat16 && args_.schedule.sum_type == DType::kBFloat16; }
  __device__ int group() const { return warp_ / format::kStrips; }
  /// The warpgroup's first row within the band, and the lane's within the warpgroup.
  __device__ int group_row() const { return ((own_rank() * kGroups) + group()) * format::kTileRows; }
  __device__ int lane_row() const { return (warp_ % format::kStrips * format::kStepSize) + (lane_ / 4); }

  __device__ std::int64_t partial_offset() const {
    const StreamK& schedule = args_.schedule;
    return (std::int64_t{schedule.partial_index(own_chunk(), own_split(), band_)} * schedule.partial_floats()) +
           group_row();
  }

  __device__ __forceinline__ void add_bias(Values& values) const {
    const auto bias_of = [&](int row) { return row < args_.pitch ? args_.epilogue.bias[row] : 0; };
    const int row = (band_ * kBandRows) + group_row() + lane_row();
    const float bias[] = {bias_of(row), bias_of(row + 8)};
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] += bias[i / 2 % 2];
  }

  __device__ __forceinline__ void write_floats(const Values& values) const {
    const int tokens = own_tokens(args_) - (lane_ % 4 * 2);
    float* const out = args_.partials + partial_offset() + (lane_ % 4 * 2 * kBandRows) + lane_row();
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int token = (i / 4 * 8) + (i % 2);
      if (token < tokens) out[(token * kBandRows) + (i / 2 % 2 * 8)] = values[i];
    }
  }

  /// Puts the warp's results into a box, as `Pieces` pieces of eight for each token, from `first_piece` on.
  /// `result(i)` is the one in the place of value i.
  template <int Pieces, typename Result>
  __device__ __forceinline__ void stage(u32 box, int first_piece, const Result& result) const {
    const int tokens = own_tokens(args_);
    const u32 to = box + swizzled((lane_ / 8 / Pieces * 8) + (lane_ % 8), first_piece + (lane_ / 8 % Pieces));
    sync_named(kEpilogueBarrier, kConsumerThreads);  // The other warps may still be multiplying the box.
#pragma unroll
    for (int token = 0; token < N; token += kWarpSize / Pieces) {
      if (token >= kWideLeastTokens && token % kStagedTokens == 0 && token >= tokens) break;
      u32 matrices[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = (token / 2) + (i / Pieces * 4) + (i % Pieces * 2);
        matrices[i] = at >= kValues ? 0 : pack_halves(result(at), result(at + 1), D::kType);
      }
      store_matrices_transposed(to + (token * kSwizzleBytes), matrices);
    }
    fence_bulk_copies();
    sync_warp();
  }

  /// This thread's place in the mailbox of one of its chunk's splits.
  __device__ uint4* mailbox(int split) const {
    const StreamK& schedule = args_.schedule;
    return row_at(reinterpret_cast<uint4*>(args_.mailboxes), (own_chunk() * schedule.splits) + split,
                  schedule.partial_floats() / 4) +
           (((own_rank() * kConsumerWarps) + warp_) * kWarpSize) + lane_;
  }

  template <bool Rounded>
  __device__ __forceinline__ void send_sums(const Values& values) const {
    uint4* const box = mailbox(own_split());
    const int messages = ceil_div(own_tokens(args_), 2 * kMessageValues<Rounded>);
#pragma unroll
    for (int i = 0; i < kValues / kMessageValues<Rounded>; ++i) {
      if (i >= messages) break;
      const float* const sums = values + (i * kMessageValues<Rounded>);
      if constexpr (Rounded) {
        const auto pair = [&](int j) { return __uint_as_float(pack_halves(sums[j], sums[j + 1], D::kType)); };
        send(reinterpret_cast<float4*>(box + (i * kClusterThreads)), {pair(0), pair(2), pair(4), pair(6)});
      } else {
        send_exact(box + (i * kClusterThreads), sums);
      }
    }
  }

  /// Adds the sums of the band's other splits, and empties their mailboxes.
  template <bool Rounded>
  __device__ __forceinline__ void receive_sums(Values& values) const {
    constexpr int kMessages = kValues / kMessageValues<Rounded>;
    constexpr int kBatch = ceil_div(kMessages, ceil_div(kMessages, 8));
    const int messages = ceil_div(own_tokens(args_), 2 * kMessageValues<Rounded>);
    const int last = args_.schedule.last_split(band_);
#pragma unroll 1
    for (int sender = own_split() + 1; sender <= last; ++sender) {
      uint4* const box = mailbox(sender);
#pragma unroll
      for (int first = 0; first < kValues / kMessageValues<Rounded>; first += kBatch) {
        uint4 received[kBatch] = {};
        for (Deadline deadline;; deadline.check()) {
#pragma unroll
          for (int i = 0; i < kBatch; ++i)
            peek(received[i], box + ((first + i) * kClusterThreads), first + i < messages);
          if (all_arrived(received)) break;
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if ((first + i) * kMessageValues<Rounded> >= kValues) break;
          if (first + i < messages) empty(box + ((first + i) * kClusterThreads));
          add<Rounded>(received[i], values + ((first + i) * kMessageValues<Rounded>));
        }
      }
    }
    __syncwarp();
  }

  template <bool Rounded>
  static __device__ __forceinline__ void add(uint4 message, float* sums) {
    const u32 words[] = {message.x, message.y, message.z, message.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (Rounded) {
        const float2 pair = widen_pair<D::kType>(words[i]);
        sums[2 * i] += pair.x, sums[(2 * i) + 1] += pair.y;
      } else {
        sums[i] += __uint_as_float(words[i]);
      }
    }
  }

  const Arguments& args_;
  int band_;
  int warp_;
  int lane_ = fresh_lane_index();
  float scales_[2] = {1, 1};
};

}  // namespace halfweight::gpu::wide
