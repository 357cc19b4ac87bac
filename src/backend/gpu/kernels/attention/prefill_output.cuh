// The results of prefill attention: written from a warp's registers, and merged where a context was split.
#pragma once

#include "backend/gpu/kernels/attention/prefill_tiles.cuh"
#include "backend/gpu/kernels/attention/softmax.cuh"

namespace halfweight::gpu {

/// One query's result over one split of its keys.
template <int D>
struct QueryPartial {
  float sums[D];
  /// The shift, and the total weight.
  float2 softmax;
  /// It keeps `sums` aligned with the sectors of L2.
  float padding[6];
};

template <int D>
__device__ inline QueryPartial<D>& partial_of(const AttentionArguments& args, int partial, int query) {
  static_assert(sizeof(QueryPartial<D>) == HeadShape{.head_dim = D}.query_partial_floats() * sizeof(float));
  return reinterpret_cast<QueryPartial<D>*>(args.scratch)[(partial * kTileQueries) + query];
}

__device__ inline Half* output_of(const AttentionArguments& args, const QueryTile& tile, int query) {
  return args.output(tile.row + tile.token_of(query), tile.head_of(query));
}

/// Swaps the index of a register with the index of a lane among its four.
__device__ __forceinline__ void transpose_in_quad(Fragment& values) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const u32 received = from_partner(upper ? values[low] : values[low + bit], bit);
      values[low] = upper ? received : values[low];
      values[low + bit] = upper ? values[low + bit] : received;
    }
  }
}

/// Writes the results of a warp's 16 queries, from `first_query` on. `out` is a tensor core's accumulator, and `weight`
/// is the lane's part of the total.
template <DType T, int D>
__device__ __forceinline__ void write_results(const AttentionArguments& args, const PrefillItem& item, int first_query,
                                              const float (&out)[D / 2], const float (&shift)[2],
                                              const float (&weight)[2]) {
  const QueryTile tile = item.queries;
  const int partial = item.partial;
  if (first_query >= tile.count) return;
  const int lane = fresh_lane_index();
  const int quad_lane = lane % 4;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = lanes_total<1, 4>(weight[half]);
    const bool exists = first_query + (lane / 4) + (8 * half) < tile.count;
    const int query = min(first_query + (lane / 4) + (8 * half), tile.count - 1);
    const float* sums = out + (2 * half);
    if (partial != kNoPartial) {
      QueryPartial<D>& to = partial_of<D>(args, partial, query);
      if (exists && quad_lane == 0) to.softmax = {shift[half], total};
#pragma unroll
      for (int i = 0; i < D / 8; ++i) {
        if (exists) reinterpret_cast<float2*>(to.sums)[(4 * i) + quad_lane] = {sums[4 * i], sums[(4 * i) + 1]};
      }
      continue;
    }
    const float scale = output_scale(args, tile.head_of(query), shift[half], total);
    Half* const head = output_of(args, tile, query);
    const int dim = exists ? args.shape.head_dim : 0;
    const auto pair = [&](int piece) { return pack_halves(sums[4 * piece] * scale, sums[(4 * piece) + 1] * scale, T); };
    if (args.shape.head_dim % 8 != 0) {  // Such heads do not start at multiples of 16 bytes.
#pragma unroll
      for (int piece = 0; piece < D / 8; ++piece) {
        if ((8 * piece) + (2 * quad_lane) < dim) reinterpret_cast<u32*>(head)[(4 * piece) + quad_lane] = pair(piece);
      }
      continue;
    }
#pragma unroll
    for (int first = 0; first < D / 8; first += 4) {
      Fragment pairs = {pair(first), pair(first + 1), pair(first + 2), pair(first + 3)};
      transpose_in_quad(pairs);
      if (8 * (first + quad_lane) < dim) {
        reinterpret_cast<uint4*>(head)[first + quad_lane] = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    }
  }
}

/// A thread merges the splits of eight channels of one query, always in the same order.
template <int D>
__device__ __forceinline__ void merge_query(const AttentionArguments& args, const MergeItem& item, int query,
                                            int channel) {
  constexpr int kAtOnce = 8;
  MergedSplits merged;
  float sums[8] = {};
#pragma unroll 1
  for (int first = 0; first < item.partials; first += kAtOnce) {
    float2 softmax[kAtOnce];
    float4 loaded[kAtOnce][2];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const auto& from = partial_of<D>(args, item.first_partial + min(first + i, item.partials - 1), query);
      softmax[i] = load_result(&from.softmax);
      loaded[i][0] = load_result(reinterpret_cast<const float4*>(from.sums + channel));
      loaded[i][1] = load_result(reinterpret_cast<const float4*>(from.sums + channel + 4));
    }
#pragma unroll
    for (int i = kAtOnce - 1; i >= 0; --i) {  // The last first, so that all loads are issued before one is awaited.
      const bool exists = first + i < item.partials;
      const float2 factors = merged.add(softmax[i].x, exists ? softmax[i].y : 0);
      const auto [low, high] = loaded[i];
      const float terms[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] = (sums[j] * factors.x) + (terms[j] * (exists ? factors.y : 0));
    }
  }
  const float scale = output_scale(args, item.queries.head_of(query), merged.shift, merged.weight);
  auto* const to = reinterpret_cast<u32*>(output_of(args, item.queries, query) + channel);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (channel + (2 * i) >= args.shape.head_dim) break;
    to[i] = pack_halves(sums[2 * i] * scale, sums[(2 * i) + 1] * scale, args.dtype);
  }
}

}  // namespace halfweight::gpu
