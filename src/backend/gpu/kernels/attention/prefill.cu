// Causal attention for segments of several tokens, in the manner of FlashAttention-3 (Shah et al.), over the cache's
// pages. The build compiles this for each kernel set with tensor cores.
//
// Work. There is one block for each SM, which does its items of the step's list (prefill_list.h) one after another.
// Warps. A producer warpgroup fills the ring (prefill_producer.cuh). Two consumer warpgroups take 64 queries each.
// Overlap. A consumer starts the scores of one tile together with the values of the tile before, and computes its
// softmax while those run. It does so across the end of an item too, so the tensor cores never drain. The consumers
// take turns to start their GEMMs, so that one's softmax also hides behind the other's GEMMs. Barriers. A stage's
// `full` counts the producers and their copies; its `empty` counts the consumer warps. A consumer fetches its own
// queries, as soon as it has the last scores of the item before.
#include "backend/gpu/kernels/attention/prefill_output.cuh"
#include "backend/gpu/kernels/attention/prefill_producer.cuh"
#include "backend/gpu/kernels/attention/widen_pages.cuh"

namespace halfweight::gpu {
namespace {

constexpr int kThreads = (kConsumerWarps + kProducerWarps) * kWarpSize;

// The first of two numbered barriers each, one for each consumer.
constexpr int kQueryBarrier = 1;
constexpr int kTurnBarrier = 3;

/// The running softmax of a lane's two queries.
struct Softmax {
  float shift[2] = {kNoScore, kNoScore};
  /// The total weight of the keys that this lane has seen.
  float weight[2] = {};
};

/// A warp's 16 queries. A lane holds queries lane / 4 and lane / 4 + 8, and columns 2 * (lane % 4) and the next of each
/// eight of their scores and outputs.
template <DType T, int D>
class Consumer {
 public:
  __device__ __forceinline__ explicit Consumer(const PrefillArguments& args) : args_(args) {}

  __device__ __forceinline__ void run() {
    fetch_queries(item_);
    clear_sums();
    begin_item();
    if (group() == 1) pass_turn();
    start_scores();
    await_wgmmas<0>();
    finish_scores();
    weigh();
    pack_weights();

#pragma unroll 1
    while (tiles_left_ > 0 || item_ + 1 < end_item_) {
      const bool ends_item = tiles_left_ == 0;
      const Softmax ended = softmax_;
      if (ends_item) ++item_, begin_item();
      turn_ += 2;
      await_turn();
      start_scores();
      start_values(turn_ - 1);
      pass_turn();
      await_wgmmas<1>();
      finish_scores();
      const bool raised = weigh();
      finish_values(turn_ - 1);
      pack_weights();
      if (ends_item) {
        write(item_ - 1, ended);
        sync_warp();  // These two keep ptxas from spilling, and let it hold the loop's addresses in uniform registers.
        pin(out_);
        clear_sums();
      } else if (raised) {
#pragma unroll
        for (int i = 0; i < D / 2; ++i) out_[i] *= shrink_[i / 2 % 2];
      }
    }
    start_values(turn_ + 1);
    finish_values(turn_ + 1);
    write(item_, softmax_);
  }

 private:
  using Layout = Tile<D>;
  static constexpr int kScores = Layout::kKeys / 2;

  [[nodiscard]] __device__ int group() const { return warp_ / 4; }
  [[nodiscard]] __device__ int first_query() const { return 16 * warp_; }

  __device__ void await_turn() const {
    if (Layout::kHopper) sync_named(kTurnBarrier + group(), kConsumerWarps * kWarpSize);
  }
  __device__ void pass_turn() const {
    if (Layout::kHopper) {
      asm volatile("bar.arrive %0,%1;" ::"r"(kTurnBarrier + 1 - group()), "n"(kConsumerWarps * kWarpSize) : "memory");
    }
  }

  /// A tile's last query stands in for those that it lacks. Channels past the pitch arrive as zeros.
  __device__ __forceinline__ void fetch_queries(int item) const {
    constexpr int kRowPieces = D / 8;
    const QueryTile& tile = args_.list.items[item].queries;
    const int lane = fresh_lane_index();
    const int query = min(first_query() + (lane % 16), tile.count - 1);
    const int index = ((tile.row + tile.token_of(query)) * args_.shape.heads) + tile.head_of(query);
    const int piece = lane % kRowPieces;
    const bool wanted = 8 * piece < args_.shape.head_dim;
    const Half* const from = args_.queries + (wanted ? 8 * piece : 0);
    const int pitch = pitch_of(args_.shape.head_dim);
    const u32 to = ring_.queries + (piece / 8 * Layout::kQueryBoxBytes) + (first_query() * kSwizzleBytes);
#pragma unroll
    for (int first = 0; first < 16; first += kWarpSize / kRowPieces) {
      const int row = first + (lane / kRowPieces);
      copy_16(to + swizzled(row, piece % 8), row_at(from, from_lane(index, row), pitch), wanted ? 16 : 0);
    }
    commit_copies();
  }

  __device__ __forceinline__ void begin_item() {
    const PrefillItem& item = args_.list.items[item_];
    const KeyTiles tiles = item.keys(args_.window, Layout::kKeys);
    tiles_left_ = uniform(tiles.count);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = min(first_query() + (fresh_lane_index() / 4) + (8 * half), item.queries.count - 1);
      age_[half] = item.queries.position_of(query) - tiles.first_key;
    }
    softmax_ = {};
    await_copies<0>();
    fence_bulk_copies();
    sync_named(kQueryBarrier + group(), kWarpgroupSize);
  }

  __device__ __forceinline__ void start_scores() {
    await_phase_watched(ring_.full(turn_), ring_.parity(turn_));
    begin_wgmmas();
    multiply_keys<T, D>(scores_, ring_.queries + (group() * 64 * kSwizzleBytes), ring_.tile(turn_));
    commit_wgmmas();
  }

  __device__ __forceinline__ void finish_scores() {
    pin(scores_);
    release(turn_);
    if (--tiles_left_ > 0 || item_ + 1 == end_item_) return;
    sync_named(kQueryBarrier + group(), kWarpgroupSize);
    fetch_queries(item_ + 1);
  }

  __device__ __forceinline__ void start_values(u32 turn) {
    begin_wgmmas();
    multiply_values<T, D>(out_, weights_, ring_.tile(turn));
    commit_wgmmas();
  }

  __device__ __forceinline__ void finish_values(u32 turn) {
    await_wgmmas<0>();
    pin(out_);
    release(turn);
  }

  __device__ void release(u32 turn) const {
    if (!Layout::kHopper) sync_warp();
    if (lane_index() == 0) arrive(ring_.empty(turn));
  }

  /// Turns the scores into weights. Returns whether a shift rose, so that earlier sums must be multiplied by `shrink_`.
  __device__ __forceinline__ bool weigh() {
    float scale = scale_;
    if (args_.score_cap != 0) {
#pragma unroll
      for (int i = 0; i < kScores; ++i) scores_[i] = capped_score(scores_[i], scale, args_.score_cap);
      scale = 1;
    }
    mask();
    const bool raised = raise_shifts(scale);
    float totals[4] = {softmax_.weight[0], 0, softmax_.weight[1], 0};
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      scores_[i] = fast_exp2((scores_[i] * scale) - softmax_.shift[i / 2 % 2]);
      totals[i % 4] += scores_[i];
    }
    softmax_.weight[0] = totals[0] + totals[1], softmax_.weight[1] = totals[2] + totals[3];
    pin(scores_);
    // These values are needed only in the next round. But without a branch here, ptxas would move the wait for the
    // earlier values' GEMM up before the exponentials, which are to run beside it.
    await_phase_watched(ring_.full(turn_ + 1), ring_.parity(turn_ + 1));
    return raised;
  }

  __device__ __forceinline__ void mask() {
    const int window = args_.window > 0 ? args_.window : INT_MAX;
    if (__any_sync(kAllLanes, age_[0] < Layout::kKeys - 1 || age_[1] >= window) != 0) {
      const int column = fresh_lane_index() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        const int distance = age_[i / 2 % 2] - column - ((i / 4 * 8) + (i % 2));
        if (static_cast<u32>(distance) >= static_cast<u32>(window)) scores_[i] = -INFINITY;
      }
    }
    age_[0] -= Layout::kKeys, age_[1] -= Layout::kKeys;
  }

  /// After an item's first tile a shift rarely has to rise, so the warp votes before it pays for that.
  __device__ __forceinline__ bool raise_shifts(float scale) {
    float largest[4] = {scores_[0], scores_[1], scores_[2], scores_[3]};
#pragma unroll
    for (int i = 4; i < kScores; ++i) largest[i % 4] = fmaxf(largest[i % 4], scores_[i]);
    const float seen[] = {fmaxf(largest[0], largest[1]) * scale, fmaxf(largest[2], largest[3]) * scale};
    float (&shift)[2] = softmax_.shift;
    if (__any_sync(kAllLanes, seen[0] - shift[0] > headroom_of(T) || seen[1] - shift[1] > headroom_of(T)) == 0) {
      return false;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float raised = fmaxf(shift[half], largest_of_lanes<1, 4>(seen[half]));
      shrink_[half] = fast_exp2(shift[half] - raised);
      shift[half] = raised;
      softmax_.weight[half] *= shrink_[half];
    }
    return true;
  }

  __device__ __forceinline__ void clear_sums() {
#pragma unroll
    for (int i = 0; i < D / 2; ++i) out_[i] = 0;
  }

  __device__ __forceinline__ void pack_weights() {
#pragma unroll
    for (int i = 0; i < kScores / 2; ++i) weights_[i / 4][i % 4] = pack_halves(scores_[2 * i], scores_[(2 * i) + 1], T);
  }

  __device__ __forceinline__ void write(int item, const Softmax& softmax) const {
    write_results<T, D>(args_, args_.list.items[item], first_query(), out_, softmax.shift, softmax.weight);
  }

  const PrefillArguments& args_;
  TileRing<D> ring_;
  int warp_ = warp_index();
  int item_ = uniform(args_.list.starts[blockIdx.x]);
  int end_item_ = uniform(args_.list.starts[blockIdx.x + 1]);
  /// The turn of the newest tile of keys.
  u32 turn_ = 0;
  /// How many of the item's tiles have no scores yet.
  int tiles_left_ = 0;
  /// The position of each query, less that of the next tile's first key.
  int age_[2] = {};
  float scale_ = score_scale(args_.scale_dim);
  Softmax softmax_;
  float shrink_[2] = {};
  float scores_[kScores];
  Fragment weights_[Layout::kPages];
  float out_[D / 2];
};

/// Reads what the producers need for their first copies, while the kernel before this one still runs.
template <int D>
__device__ void warm_caches(const PrefillArguments& args, const PrefillItem& item) {
  const int first_key = item.keys(args.window, Tile<D>::kKeys).first_key;
  const int position = min(first_key + (lane_index() * kPageTokens), item.queries.token.position);
  asm volatile("prefetch.global.L1 [%0];" ::"l"(&page_at(args.tables, item.queries.token, position / kPageTokens)));
#ifndef HALFWEIGHT_AMPERE
  if (args.cache_type == CacheType::kHalf && lane_index() == 0) prefetch_map(args.cache_map);
#endif
}

template <DType T, int D>
__global__ void __launch_bounds__(kThreads, 1) prefill(const __grid_constant__ PrefillArguments args) {
  const int first_item = args.list.starts[blockIdx.x];
  if (first_item == args.list.starts[blockIdx.x + 1]) return;
  if (threadIdx.x < Tile<D>::kStages) {
    init_barrier(TileRing<D>().full(threadIdx.x), full_arrivals(args.cache_type));
    init_barrier(TileRing<D>().empty(threadIdx.x), kConsumerWarps);
  }
  if (warp_index() == 1) warm_caches<D>(args, args.list.items[first_item]);
  __syncthreads();

  await_inputs();
  release_next_kernel();
  if (warp_index() >= kConsumerWarps) {
    shrink_registers<40>();
    Producer<T, D>(args).run();
  } else {
    grow_registers<232>();
    Consumer<T, D>(args).run();
  }
}

constexpr int kMergeThreads = 128;
constexpr int kMergeBlocksPerSm = 4;

/// The grid is the same for every step, and strides over the list's merges.
template <int D>
__global__ void __launch_bounds__(kMergeThreads) merge_splits(const __grid_constant__ PrefillArguments args) {
  constexpr int kRowPieces = D / 8;
  release_next_kernel();
  const int merges = args.list.counts->merges;
  if (merges == 0) return await_inputs();
#pragma unroll 1
  for (auto i = static_cast<int>(((blockIdx.x * kMergeThreads) + threadIdx.x) / kRowPieces); i < merges * kTileQueries;
       i += static_cast<int>(gridDim.x) * kMergeThreads / kRowPieces) {
    // Tiles vary fastest, so that the few queries of drafts are spread over all blocks.
    const MergeItem item = args.list.merges[i % merges];
    await_inputs();
    if (i / merges < item.queries.count) merge_query<D>(args, item, i / merges, 8 * (lane_index() % kRowPieces));
  }
}

template <DType T, int D>
__global__ void __launch_bounds__(kWidenThreads) widen_pages(const __grid_constant__ WidenArguments args) {
  release_next_kernel();
  widen_head_pages<T, D>(args);
}

/// Makes the 16-bit copy of an FP8 cache, and points `args` to it.
template <DType T, int D>
void launch_widen_pages(PrefillArguments& args, const StepShape& step, Stream stream) {
  constexpr int kBlocksPerSm = 12;
  auto* const copy = reinterpret_cast<Half*>(args.scratch + args.shape.prefill_partial_floats(step));
  launch<widen_pages<T, D>>({.blocks = dim3(kBlocksPerSm * step.prefill_blocks), .threads = kWidenThreads}, stream,
                            WidenArguments{args, args.list.counts, copy});
  args.cache = copy;
  args.cache_type = CacheType::kHalf;
  args.cache_pages = step.widened_pages;
  args.reads_copy = true;
}

CUtensorMap map_cache(const AttentionArguments& args) {
  const int pitch = pitch_of(args.shape.head_dim);
  const Extent extent{pitch, CacheLayout::kHeadPageRows, args.cache_pages * args.shape.kv_heads};
  return map_boxes(static_cast<const Half*>(args.cache), extent, pitch, kPageTokens);
}

}  // namespace

template <>
void launch_prefill_attention<kKernelSet>(const AttentionArguments& args, const StepShape& step, Stream stream) {
  launch_build_heads(args, step.rows, true, stream);
  with_head_type(args, [&]<DType T, int D>() {
    PrefillArguments whole{args, PrefillTables(args.tables, step), false, {}};
    // A layer with a window would read little of the copy.
    if (step.widened_pages > 0 && args.window == 0) launch_widen_pages<T, D>(whole, step, stream);
    if (kKernelSet == KernelSet::kHopper && whole.cache_type == CacheType::kHalf) whole.cache_map = map_cache(whole);
    const Grid grid{.blocks = dim3(step.prefill_blocks), .threads = kThreads, .shared_bytes = Tile<D>::kSharedBytes};
    launch<prefill<T, D>>(grid, stream, whole);
    if (!step.merges) return;
    launch<merge_splits<D>>({.blocks = dim3(kMergeBlocksPerSm * step.prefill_blocks), .threads = kMergeThreads}, stream,
                            whole);
  });
}

}  // namespace halfweight::gpu
