// Attention on CUDA cores, with a running maximum, for decoded and for prompt tokens alike. A kernel before builds
// their heads, and one after merges the splits of a decoded token.
//
// A block takes one token's team of heads, and walks a range of keys 128 at a time. For each such tile, with a barrier
// after each phase: a thread scores a key for every head; a warp turns a head's scores into weights; and a thread adds
// two channels of its share of the values, for every head.
#define HALFWEIGHT_PORTABLE

#include "backend/gpu/kernels/attention/build_heads.cuh"
#include "backend/gpu/kernels/attention/softmax.cuh"

namespace halfweight::gpu {
namespace {

constexpr int kTileKeys = kHeadThreads;

/// One split's result for one head.
template <int D>
struct SplitSums {
  float values[D];
  float shift;
  float weight;
  float padding[2];
};

/// A block's shared memory.
template <int D>
struct Memory {
  /// This many threads have the same two channels, and share out the keys.
  static constexpr int kShares = 2 * kHeadThreads / D;

  alignas(16) float queries[kTeamHeads][D];
  alignas(16) float weights[kTileKeys][kTeamHeads];
  const KvCache::Element* keys[kTileKeys];
  float shift[kTeamHeads];
  float weight[kTeamHeads];
  /// The factor for earlier weights, after the last tile has raised the shift.
  float shrink[kTeamHeads];
  float2 sums[kTeamHeads][kHeadThreads];
};

template <DType T, int D>
class Walk {
 public:
  __device__ Walk(const AttentionArguments& args, Memory<D>& memory, const Team& team, int row)
      : args_(args), memory_(memory), team_(team), pitch_(pitch_of(args.shape.head_dim)) {
#pragma unroll
    for (int first = 0; first < kTeamHeads * D; first += kHeadThreads) {
      const int i = first + thread();
      const bool present = i / D < team.heads && i % D < args.shape.head_dim;
      memory.queries[i / D][i % D] = present ? widen_half(query_of(args, row, team.first_head + (i / D))[i % D], T) : 0;
    }
    if (thread() < kTeamHeads) memory.shift[thread()] = kNoScore, memory.weight[thread()] = 0;
    __syncthreads();
  }

  /// Attends to the keys from `first` up to `end`. Afterwards `total` gives the result.
  __device__ __forceinline__ void run(const TokenRow& token, int first, int end) {
    for (; first < end; first += kTileKeys) {
      const int count = min(kTileKeys, end - first);
      score(thread() < count ? KvCache(args_).key(token, first + thread(), team_.kv_head) : nullptr);
      __syncthreads();
      for (int head = warp_index(); head < kTeamHeads; head += kHeadWarps) weigh(head);
      __syncthreads();
      add_values(count);
      __syncthreads();
    }
#pragma unroll
    for (int head = 0; head < kTeamHeads; ++head) memory_.sums[head][thread()] = sums_[head];
    __syncthreads();
  }

  __device__ float total(int head, int channel) const {
    float sum = 0;
#pragma unroll
    for (int share = 0; share < Memory<D>::kShares; ++share) {
      sum += reinterpret_cast<const float*>(memory_.sums[head])[(share * D) + channel];
    }
    return sum;
  }

 private:
  static __device__ int thread() { return static_cast<int>(threadIdx.x); }

  __device__ __forceinline__ void score(const KvCache::Element* key) const {
    float scores[kTeamHeads] = {};
#pragma unroll 8
    for (int channel = 0; channel < (key == nullptr ? 0 : pitch_); channel += 8) {
      const uint4 piece = KvCache(args_).load_key(key, channel);
      const float2 pairs[] = {widen_pair<T>(piece.x), widen_pair<T>(piece.y), widen_pair<T>(piece.z),
                              widen_pair<T>(piece.w)};
#pragma unroll
      for (int head = 0; head < kTeamHeads; ++head) {
        const float* query = &memory_.queries[head][channel];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          scores[head] = fmaf(pairs[i].x, query[2 * i], fmaf(pairs[i].y, query[(2 * i) + 1], scores[head]));
        }
      }
    }
    memory_.keys[thread()] = key;
    const float scale = score_scale(args_.scale_dim);
#pragma unroll
    for (int head = 0; head < kTeamHeads; ++head) {
      memory_.weights[thread()][head] = key == nullptr ? -INFINITY : scores[head] * scale;
    }
  }

  __device__ __forceinline__ void weigh(int head) const {
    const float before = memory_.shift[head];
    float shift = before;
    for (int key = lane_index(); key < kTileKeys; key += kWarpSize) shift = fmaxf(shift, memory_.weights[key][head]);
    shift = largest_of_lanes<1, kWarpSize>(shift);
    float weight = 0;
    for (int key = lane_index(); key < kTileKeys; key += kWarpSize) {
      weight += memory_.weights[key][head] = fast_exp2(memory_.weights[key][head] - shift);
    }
    weight = warp_total(weight);
    sync_warp();
    if (lane_index() > 0) return;
    memory_.shrink[head] = fast_exp2(before - shift);
    memory_.weight[head] = (memory_.weight[head] * memory_.shrink[head]) + weight;
    memory_.shift[head] = shift;
  }

  __device__ __forceinline__ void add_values(int count) {
    const int channel = thread() % (D / 2) * 2;
    if (channel >= pitch_) return;
#pragma unroll
    for (int head = 0; head < kTeamHeads; ++head) {
      sums_[head].x *= memory_.shrink[head], sums_[head].y *= memory_.shrink[head];
    }
#pragma unroll 8
    for (int key = thread() / (D / 2); key < count; key += Memory<D>::kShares) {
      const float2 value = widen_pair<T>(KvCache(args_).load_value(memory_.keys[key], channel));
#pragma unroll
      for (int head = 0; head < kTeamHeads; ++head) {
        const float weight = memory_.weights[key][head];
        sums_[head].x = fmaf(weight, value.x, sums_[head].x), sums_[head].y = fmaf(weight, value.y, sums_[head].y);
      }
    }
  }

  const AttentionArguments& args_;
  Memory<D>& memory_;
  Team team_;
  int pitch_;
  float2 sums_[kTeamHeads] = {};
};

template <DType T>
__device__ void write_out(const AttentionArguments& args, int row, int head, int channel, float value) {
  const int dim = args.shape.head_dim;
  row_at(args.out, row, pitch_of(args.shape.heads * dim))[(head * dim) + channel] = narrow(value, T);
}

/// Where a team's results for one decode item lie.
template <int D>
__device__ SplitSums<D>* split_sums(const AttentionArguments& args, int team, int item) {
  static_assert(kTeamHeads * sizeof(SplitSums<D>) == HeadShape{.head_dim = D}.partial_floats() * sizeof(float));
  return row_at(reinterpret_cast<SplitSums<D>*>(args.mailboxes), (item * args.shape.teams()) + team, kTeamHeads);
}

struct Arguments : AttentionArguments {
  /// Whether a block takes a row of a prompt, and not a decode item.
  bool prefills;
};

template <DType T, int D>
__global__ void __launch_bounds__(kHeadThreads) attend(const __grid_constant__ Arguments args) {
  __shared__ Memory<D> memory;
  const int row = static_cast<int>(gridDim.x - 1 - blockIdx.x);  // The longest rows start first.
  const DecodeItem item = args.prefills ? DecodeItem{.row = row, .splits = 1, .token = args.tables.rows[row]}
                                        : args.tables.decode_items[blockIdx.x];
  if (item.splits == 0 || item.token.prefills() != args.prefills) return;
  const Team team(args.shape, static_cast<int>(blockIdx.y));
  const int oldest = first_visible(args, item.token);
  const auto bound = [&](std::int64_t split) {
    return oldest + static_cast<int>(split * (item.token.position + 1 - oldest) / item.splits);
  };
  Walk<T, D> walk(args, memory, team, item.row);
  walk.run(item.token, bound(item.split), bound(item.split + 1));

  for (auto i = static_cast<int>(threadIdx.x); i < team.heads * D; i += kHeadThreads) {
    const int head = i / D;
    const int channel = i % D;
    if (channel >= args.shape.head_dim) continue;
    if (item.splits == 1) {
      write_out<T>(args, item.row, team.first_head + head, channel, walk.total(head, channel) / memory.weight[head]);
      continue;
    }
    SplitSums<D>& sums = split_sums<D>(args, static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.x))[head];
    sums.values[channel] = walk.total(head, channel);
    if (channel == 0) sums.shift = memory.shift[head], sums.weight = memory.weight[head];
  }
}

/// Merges a token's splits. The block of its first split does that for one head, with a thread for each channel.
template <DType T, int D>
__global__ void __launch_bounds__(D) merge_splits(const __grid_constant__ AttentionArguments args) {
  const DecodeItem item = args.tables.decode_items[blockIdx.x];
  const auto channel = static_cast<int>(threadIdx.x);
  const auto index = static_cast<int>(blockIdx.y / kTeamHeads);
  const auto head = static_cast<int>(blockIdx.y % kTeamHeads);
  const Team team(args.shape, index);
  if (item.split > 0 || item.splits < 2 || head >= team.heads || channel >= args.shape.head_dim) return;
  float shift = kNoScore;
  float weight = 0;
  float value = 0;
#pragma unroll 8
  for (int split = 0; split < item.splits; ++split) {
    const SplitSums<D>& sums = split_sums<D>(args, index, static_cast<int>(blockIdx.x) + split)[head];
    const float raised = fmaxf(shift, sums.shift);
    const float shrink = fast_exp2(shift - raised);
    const float share = fast_exp2(sums.shift - raised);
    weight = (weight * shrink) + (sums.weight * share);
    value = (value * shrink) + (sums.values[channel] * share);
    shift = raised;
  }
  write_out<T>(args, item.row, team.first_head + head, channel, value / weight);
}

}  // namespace

template <>
void launch_decode_attention<kKernelSet>(const AttentionArguments& args, const StepShape& step, Stream stream) {
  with_head_type(args, [&]<DType T, int D>() {
    launch_decode_heads<T, D>(args, step, stream);
    launch<attend<T, D>>({.blocks = dim3(step.decode_items, args.shape.teams()), .threads = kHeadThreads}, stream,
                         Arguments{args, false});
    launch<merge_splits<T, D>>({.blocks = dim3(step.decode_items, args.shape.teams() * kTeamHeads), .threads = D},
                               stream, args);
  });
}

template <>
void launch_prefill_attention<kKernelSet>(const AttentionArguments& args, const StepShape& step, Stream stream) {
  with_head_type(args, [&]<DType T, int D>() {
    launch_prefill_heads<T, D>(args, step, stream);
    launch<attend<T, D>>({.blocks = dim3(step.rows, args.shape.teams()), .threads = kHeadThreads}, stream,
                         Arguments{args, true});
  });
}

}  // namespace halfweight::gpu
