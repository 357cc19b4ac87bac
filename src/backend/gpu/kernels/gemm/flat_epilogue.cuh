// What a consumer warp of the flat kernel does with its sums for one band: it leaves them as partial sums for the next
// kernel, or it takes part in the fused epilogue.
//
// For the epilogue, the split that starts a band collects the sums of the band's other splits, each of which sends them
// through its own mailbox. A GEMM that is launched alone uses each mailbox once, and leaves it empty. The persistent
// kernel uses it in every layer, and tags the sums instead. A block waits only for blocks of a lower index;
// runtime/launch.cuh says why those have started.
#pragma once

#include "backend/gpu/kernels/gemm/activation.cuh"
#include "backend/gpu/kernels/gemm/flat_ring.cuh"
#include "backend/gpu/kernels/sync/mailbox.cuh"

namespace halfweight::gpu::flat {

struct TokenRange {
  int first = 0;
  int count = 0;
};

/// A consumer thread's place in the mailbox of one of its chunk's splits.
template <typename K>
__device__ uint4* mailbox_of(const Work& args, int split, int warp, int lane) {
  return row_at(reinterpret_cast<uint4*>(args.mailboxes), (own_chunk() * args.schedule.splits) + split,
                K::Sums::kValues / 4 * K::kConsumerWarps * kWarpSize) +
         (warp * kWarpSize) + lane;
}

template <typename K, int Values>
__device__ __forceinline__ void send_sums(uint4* box, const float (&values)[Values]) {
#pragma unroll
  for (int i = 0; i < Values / 4; ++i) send_exact(box + (i * K::kConsumerWarps * kWarpSize), values + (4 * i));
}

/// Adds the sums from `box` and the mailboxes after it, and empties those.
template <typename K, int Values>
__device__ __forceinline__ void receive_sums(uint4* box, int senders, float (&values)[Values]) {
  constexpr int kQuads = Values / 4;
  constexpr int kBoxQuads = K::Sums::kValues / 4;
  constexpr int kConsumers = K::kConsumerWarps * kWarpSize;
  // A thread has loads in flight for this many of a sender's quads, which are groups of four sums.
  constexpr int kBatch = K::kGroups == 2 && kQuads % 8 == 0 ? 8 : std::min(kQuads, 4);
  constexpr int kSenders = kQuads <= 4 ? 2 : 1;
#pragma unroll 1
  for (; senders > 0; senders -= kSenders, box += kSenders * kBoxQuads * kConsumers) {
#pragma unroll
    for (int first = 0; first < kQuads; first += kBatch) {
      const auto address = [&](int i) {
        return box + (((i / kBatch * kBoxQuads) + first + (i % kBatch)) * kConsumers);
      };
      uint4 quads[kSenders * kBatch] = {};
      for (Deadline deadline;; deadline.check()) {
#pragma unroll
        for (int i = 0; i < kSenders * kBatch; ++i) peek(quads[i], address(i), i < kBatch || i / kBatch < senders);
        if (all_arrived(quads)) break;
      }
#pragma unroll
      for (int i = 0; i < kSenders * kBatch; ++i) {
        if (i < kBatch || i / kBatch < senders) empty(address(i));
        float* sums = values + (4 * (first + (i % kBatch)));
        sums[0] += __uint_as_float(quads[i].x), sums[1] += __uint_as_float(quads[i].y);
        sums[2] += __uint_as_float(quads[i].z), sums[3] += __uint_as_float(quads[i].w);
      }
    }
  }
  __syncwarp();
}

/// Writes the activations from `row` on. A transposition gives each lane two consecutive outputs of one token.
template <typename K, int Values>
__device__ __forceinline__ void write_activated(const Work& args, const float (&values)[Values], TokenRange chunk,
                                                int row, int lane) {
  constexpr int kQuads = Values / 4;
  const bool gates = inputs_of(args.epilogue.activation) == 2;
  const bool rectifies = args.epilogue.activation == Activation::kRelu;
  const int pitch = gates ? args.pitch / 2 : args.pitch;
  const int tokens = row < args.pitch ? chunk.count - (lane / 4) : 0;
  Half* const out =
      row_at(args.epilogue.out, chunk.first + (lane / 4), pitch) + (gates ? row / 2 : row) + (lane % 4 * 2);
  const auto write = [&](int quad, int half, float first, float second) {
    const u32 pair = transpose(pack_halves(first, second, K::kType));
    if (8 * quad < tokens && row + (8 * half) < args.pitch) {
      auto* const to = reinterpret_cast<u32*>(row_at(out, 8 * quad, pitch) + (8 * half));
      if constexpr (K::kPersistent) {
        send(to, pair);
      } else {
        *to = pair;
      }
    }
  };
  const auto write_gated = [&]<Activation A>() {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      write(i, 0, gated<A>(values[4 * i], values[(4 * i) + 2]), gated<A>(values[(4 * i) + 1], values[(4 * i) + 3]));
    }
  };
  if (with_gated_activation(args.epilogue.activation, write_gated)) return;
  const auto activated = [&](float value) { return rectifies ? rectified(value) : value; };
#pragma unroll
  for (int i = 0; i < 2 * kQuads; ++i) write(i / 2, i % 2, activated(values[2 * i]), activated(values[(2 * i) + 1]));
}

template <typename K>
class BandEpilogue {
 public:
  using Values = float[K::Sums::kValues];

  /// Fetches the rows' scales, so construct it before the sums are computed.
  __device__ __forceinline__ BandEpilogue(const Work& args, int band, int warp)
      : args_(args), band_(band), warp_(warp) {
    if constexpr (K::kHasRowScales) {
      const float* scales = args.matrix.scales +
                            (tile_row_of<K>(args, band, warp / format::kStrips) * format::kTileRows) +
                            (warp % format::kStrips * format::kStepSize) + (lane_ / 4);
      scales_[0] = scales[0], scales_[1] = scales[8];
    }
  }

  __device__ __forceinline__ void deliver(Values& values, bool starts_band) {
    lane_ = fresh_lane_index();
    const int row = (band_ * kBandRows) + (warp_ * format::kStepSize);
    const bool collects = args_.epilogue.out != nullptr && starts_band;
    float bias[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = row + (8 * half) + (lane_ / 4);
      if (collects && args_.epilogue.bias != nullptr && own < args_.pitch) bias[half] = args_.epilogue.bias[own];
    }
#pragma unroll
    for (int i = 0; i < K::Sums::kValues; ++i) values[i] = fmaf(values[i], scales_[i / 2 % 2], bias[i / 2 % 2]);
    if (args_.epilogue.out == nullptr) return write_partial(values);
    if constexpr (K::kPersistent) {
      // No output depends on a warp past the last row, so nothing would keep its tags in step with its sender's.
      if (row >= args_.pitch) return;
      static_assert(kQuads == 1);
      if (!collects) return send_tagged(reinterpret_cast<float4*>(mailbox(own_split())), values, args_.tag);
      receive_tagged_sums(values);
    } else {
      if (!collects) return send_sums<K>(mailbox(own_split()), values);
      receive_sums<K>(mailbox(own_split() + 1), args_.schedule.last_split(band_) - own_split(), values);
    }
    write_activated<K>(args_, values, {own_chunk() * K::kTokens, tokens()}, row, lane_);
  }

 private:
  static constexpr int kBandRows = K::kGroups * format::kTileRows;
  static constexpr int kQuads = K::Sums::kValues / 4;
  static constexpr int kConsumers = K::kConsumerWarps * kWarpSize;

  __device__ int tokens() const { return args_.tokens - (own_chunk() * K::kTokens); }

  __device__ __forceinline__ void write_partial(const Values& values) const {
    const int tokens = this->tokens() - (lane_ % 4 * 2);
    float* out = row_at(args_.partials, args_.schedule.partial_index(own_chunk(), own_split(), band_),
                        args_.schedule.partial_floats()) +
                 (lane_ % 4 * 2 * kBandRows) + (warp_ * format::kStepSize) + (lane_ / 4);
#pragma unroll
    for (int i = 0; i < K::Sums::kValues; ++i) {
      const int token = (i / 4 * 8) + (i % 2);
      float* const to = out + (token * kBandRows) + (i / 2 % 2 * 8);
      if (token >= tokens) continue;
      if constexpr (K::kPersistent) {
        send_tagged(to, values[i], args_.tag);
      } else {
        *to = values[i];
      }
    }
  }

  __device__ uint4* mailbox(int split) const { return mailbox_of<K>(args_, split, warp_, lane_); }

  __device__ __forceinline__ void receive_tagged_sums(Values& values) const {
    int senders = args_.schedule.last_split(band_) - own_split();
    const auto* box = reinterpret_cast<const float4*>(mailbox(own_split() + 1));
#pragma unroll 1
    for (; senders > 0; senders -= 2, box += 2 * kConsumers) {
      auto first = tagged_zero<float4>(args_.tag);
      float4 second = first;
      for (Deadline deadline;; deadline.check()) {
        peek(first, box, true);
        peek(second, box + kConsumers, senders > 1);
        if (opaque(untagged(first, args_.tag) | untagged(second, args_.tag)) % 2 == 0) break;
      }
      values[0] += first.x + second.x, values[1] += first.y + second.y;
      values[2] += first.z + second.z, values[3] += first.w + second.w;
    }
    __syncwarp();
  }

  const Work& args_;
  int band_;
  int warp_;
  int lane_ = fresh_lane_index();
  float scales_[2] = {1, 1};
};

}  // namespace halfweight::gpu::flat
