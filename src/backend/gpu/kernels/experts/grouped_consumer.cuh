// The grouped kernel's consumer warps. They are the flat kernel's, but learn each band from the producer, and multiply
// only as many rows as its chunk needs.
#pragma once

#include "backend/gpu/kernels/experts/grouped_ring.cuh"
#include "backend/gpu/kernels/gemm/flat_consumer.cuh"

namespace halfweight::gpu::grouped {

/// Weights a warp's sums, from `row` on, and writes them to `terms`, which is [term][pitch]. Lane i has the `term` of
/// the chunk's row i.
template <int Values>
__device__ __forceinline__ void write_terms(float* terms, int pitch, const float (&values)[Values], Term term,
                                            int tokens, int row, int lane) {
#pragma unroll
  for (int i = 0; i < Values / 2; ++i) {
    const int token = (i / 2 * 8) + (lane % 4 * 2) + (i % 2);
    float* const out = row_at(terms, from_lane(term.index, token), pitch) + row + (lane / 4);
    const float weight = from_lane(term.weight, token);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (token < tokens && row + (8 * half) < pitch)
        out[8 * half] = weight * values[(i / 2 * 4) + (2 * half) + (i % 2)];
    }
  }
}

/// Sums for a whole tile, of which only those for the chunk's `rows`, rounded up to a step, are computed. Below a third
/// of the tile, decoding takes the time in any case.
template <typename K>
struct ChunkSums : TensorSums<K::kType, K::kTokens> {
  int rows;

  template <int Width = round_up(K::kTokens / 3, kRowStep<K>), typename Word>
  __device__ __forceinline__ void add(const Word& a, u32 box) {
    if constexpr (Width < K::kTokens) {
      if (rows > Width) return add<Width + kRowStep<K>>(a, box);
    }
    multiply_word<K::kType, Width>(this->values, a, box);
  }
};

/// Multiplies a run, and delivers its sums. Rows past the chunk's end give sums that are dropped.
template <typename K>
__device__ __forceinline__ void multiply_run(const Work& args, flat::Consumer<K>& consumer, const Run& run, int warp) {
  const auto stack_row = [&](int lane) {
    return (tile_row_of<K>(args, run, warp / format::kStrips) * format::kTileRows) +
           (warp % format::kStrips * format::kStepSize) + (lane / 4);
  };
  int lane = fresh_lane_index();
  float scales[2] = {1, 1};
  if constexpr (K::kHasRowScales) {
    const float* const first = args.matrix.scales + stack_row(lane);
    scales[0] = first[0], scales[1] = first[8];
  }
  const int rows = uniform(int{run.chunk.rows});
  const bool writes_terms = can_write_terms(K::kTokens) && args.epilogue.out == nullptr;
  Term term{.weight = 1};
  if (writes_terms && lane < rows) term = load_routed(args.routing.terms + run.chunk.first_row + lane);

  ChunkSums<K> sums{{}, rows};
  consumer.accumulate(uniform(int{run.items}), sums);

  lane = fresh_lane_index();
  const int senders = uniform(int{run.senders});
  float bias[2] = {};
  if (args.epilogue.bias != nullptr && senders >= 0) {
    const float* const first = args.epilogue.bias + stack_row(lane);
    bias[0] = first[0], bias[1] = first[8];
  }
  const int row = (run.band * K::kGroups * format::kTileRows) + (warp * format::kStepSize);
  // One epilogue serves every width, a step of rows at a time.
#pragma unroll
  for (int first = 0; first < K::kTokens; first += kRowStep<K>) {
    if (first > 0 && first >= rows) break;
    float values[kRowStep<K> / 2];
#pragma unroll
    for (int i = 0; i < kRowStep<K> / 2; ++i)
      values[i] = fmaf(sums.values[(first / 2) + i], scales[i / 2 % 2], bias[i / 2 % 2]);
    const auto mailbox = [&](int split) {
      return flat::mailbox_of<K>(args, split, warp, lane) + (first / 8 * K::kConsumerWarps * kWarpSize);
    };
    if (senders < 0) {
      flat::send_sums<K>(mailbox(flat::own_split()), values);
      continue;
    }
    if (senders > 0) flat::receive_sums<K>(mailbox(flat::own_split() + 1), senders, values);
    if (writes_terms) return write_terms(args.partials, args.pitch, values, term, rows, row, lane);
    flat::write_activated<K>(args, values, {run.chunk.first_row + first, rows - first}, row, lane);
  }
}

template <typename K>
__device__ __forceinline__ void consume(const Work& args, const flat::Ring<K>& ring, const Control& control, int items,
                                        int warp) {
  K::Decoder::prepare(ring.scratch(warp));
  flat::Consumer<K> consumer(ring, warp, items);
  release_next_kernel();  // The first stage is full, so the routing is there.
  for (int item = 0; item < items;) {
    // The consumer has always awaited the stage of its next item.
    const Run run = control.runs[item % args.stages];
    multiply_run<K>(args, consumer, run, warp);
    item += uniform(int{run.items});
  }
}

}  // namespace halfweight::gpu::grouped
