// Attention on CUDA cores, with a running maximum, for decoded and for prompt tokens alike. A kernel before builds
// their heads, and one after merges the splits of a decoded token.
//
// A block takes one token's team of heads, and walks a range of keys 128 at a time. For each such tile, with a barrier
// after each phase: a thread scores a key for every head; a warp turns a head's scores into weights; and a thread adds
// two channels of its share of the values, for every head.
#define HALFWEIGHT_PORTABLE

#include "backend/gpu/kernels/attention/heads.cuh"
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
  /// The head page of each key.
  int head_pages[kTileKeys];
  float shift[kTeamHeads];
  float weight[kTeamHeads];
  /// The factor for earlier weights, after the last tile has raised the shift.
  float shrink[kTeamHeads];
  float2 sums[kTeamHeads][kHeadThreads];
};

/// Loads `Count` channels of a key or a value, from a multiple of `Count` on.
template <DType T, CacheType C, int Count>
__device__ __forceinline__ void load_channels(const AttentionArguments& args, int head_page, int which, int position,
                                              int channel, float (&to)[Count]) {
  using Element = typename KvCache<C>::Element;
  struct alignas(Count * sizeof(Element)) Run {
    Element elements[Count];
  };
  const KvCache<C> cache(args);
  const Run run = *reinterpret_cast<const Run*>(cache.vector(head_page, which, position) + channel);
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if constexpr (C == CacheType::kFp8) {
      to[i] = format::CacheScale{*cache.scale(head_page, which, position)}.decode(run.elements[i]);
    } else {
      to[i] = widen_half(run.elements[i], T);
    }
  }
}

template <DType T, int D, CacheType C>
class Walk {
 public:
  __device__ Walk(const AttentionArguments& args, Memory<D>& memory, const Team& team, int row)
      : args_(args), memory_(memory), team_(team), pitch_(pitch_of(args.shape.head_dim)) {
#pragma unroll
    for (int first = 0; first < kTeamHeads * D; first += kHeadThreads) {
      const int i = first + thread();
      const bool present = i / D < team.heads && i % D < args.shape.head_dim;
      memory.queries[i / D][i % D] = present ? widen_half(args.query(row, team.first_head + (i / D))[i % D], T) : 0;
    }
    if (thread() < kTeamHeads) memory.shift[thread()] = kNoScore, memory.weight[thread()] = 0;
    __syncthreads();
  }

  /// Attends to the keys from `first` up to `end`. Afterwards `total` gives the result.
  __device__ __forceinline__ void run(const TokenRow& token, int first, int end) {
    for (; first < end; first += kTileKeys) {
      const int count = min(kTileKeys, end - first);
      const int position = first + min(thread(), count - 1);
      const int head_page = KvCache<C>(args_).head_page(token, position, team_.kv_head);
      memory_.head_pages[thread()] = head_page;
      score(head_page, position, thread() < count);
      __syncthreads();
      for (int head = warp_index(); head < kTeamHeads; head += kHeadWarps) weigh(head);
      __syncthreads();
      add_values(first, count);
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

  __device__ __forceinline__ void score(int head_page, int position, bool exists) const {
    float scores[kTeamHeads] = {};
#pragma unroll 8
    for (int channel = 0; channel < (exists ? pitch_ : 0); channel += 8) {
      float key[8];
      load_channels<T, C>(args_, head_page, kKeyVector, position, channel, key);
#pragma unroll
      for (int head = 0; head < kTeamHeads; ++head) {
#pragma unroll
        for (int i = 0; i < 8; ++i) scores[head] = fmaf(key[i], memory_.queries[head][channel + i], scores[head]);
      }
    }
    const float scale = score_scale(args_.scale_dim);
#pragma unroll
    for (int head = 0; head < kTeamHeads; ++head) {
      const float cap = args_.score_cap;
      const float score = cap == 0 ? scores[head] * scale : capped_score(scores[head], scale, cap);
      memory_.weights[thread()][head] = exists ? score : -INFINITY;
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

  __device__ __forceinline__ void add_values(int first, int count) {
    const int channel = thread() % (D / 2) * 2;
    if (channel >= pitch_) return;
#pragma unroll
    for (int head = 0; head < kTeamHeads; ++head) {
      sums_[head].x *= memory_.shrink[head], sums_[head].y *= memory_.shrink[head];
    }
#pragma unroll 8
    for (int key = thread() / (D / 2); key < count; key += Memory<D>::kShares) {
      float value[2];
      load_channels<T, C>(args_, memory_.head_pages[key], kValueVector, first + key, channel, value);
#pragma unroll
      for (int head = 0; head < kTeamHeads; ++head) {
        const float weight = memory_.weights[key][head];
        sums_[head].x = fmaf(weight, value[0], sums_[head].x), sums_[head].y = fmaf(weight, value[1], sums_[head].y);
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
__device__ void write_out(const AttentionArguments& args, int row, int head, int channel, float sum,
                          const MergedSplits& softmax) {
  args.output(row, head)[channel] = narrow(sum * output_scale(args, head, softmax.shift, softmax.weight), T);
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

template <DType T, int D, CacheType C>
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
  Walk<T, D, C> walk(args, memory, team, item.row);
  walk.run(item.token, bound(item.split), bound(item.split + 1));

  for (auto i = static_cast<int>(threadIdx.x); i < team.heads * D; i += kHeadThreads) {
    const int head = i / D;
    const int channel = i % D;
    if (channel >= args.shape.head_dim) continue;
    if (item.splits == 1) {
      write_out<T>(args, item.row, team.first_head + head, channel, walk.total(head, channel),
                   {memory.shift[head], memory.weight[head]});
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
  MergedSplits merged;
  float value = 0;
#pragma unroll 8
  for (int split = 0; split < item.splits; ++split) {
    const SplitSums<D>& sums = split_sums<D>(args, index, static_cast<int>(blockIdx.x) + split)[head];
    const float2 factors = merged.add(sums.shift, sums.weight);
    value = (value * factors.x) + (sums.values[channel] * factors.y);
  }
  write_out<T>(args, item.row, team.first_head + head, channel, value, merged);
}

template <DType T, int D>
void launch_attend(const Arguments& args, int rows, int items, Stream stream) {
  launch_build_heads(args, rows, args.prefills, stream);
  const Grid grid{.blocks = dim3(items, args.shape.teams()), .threads = kHeadThreads};
  if (args.cache_type == CacheType::kFp8) return launch<attend<T, D, CacheType::kFp8>>(grid, stream, args);
  launch<attend<T, D, CacheType::kHalf>>(grid, stream, args);
}

}  // namespace

template <>
void launch_decode_attention<kKernelSet>(const AttentionArguments& args, const StepShape& step, Stream stream) {
  with_head_type(args, [&]<DType T, int D>() {
    launch_attend<T, D>({args, false}, step.rows, step.decode_items, stream);
    launch<merge_splits<T, D>>({.blocks = dim3(step.decode_items, args.shape.teams() * kTeamHeads), .threads = D},
                               stream, args);
  });
}

template <>
void launch_prefill_attention<kKernelSet>(const AttentionArguments& args, const StepShape& step, Stream stream) {
  with_head_type(args, [&]<DType T, int D>() { launch_attend<T, D>({args, true}, step.rows, step.rows, stream); });
}

}  // namespace halfweight::gpu
