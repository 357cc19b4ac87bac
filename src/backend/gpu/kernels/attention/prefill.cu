// Causal attention for segments of several tokens, in the manner of FlashAttention-3 (Shah et al.), over the cache's
// pages. The build compiles this for each kernel set with tensor cores.
//
// Work. There is one block for each SM, which does its items of the step's list (prefill_list.h) one after another.
// Warps. A producer warpgroup fills a ring of tiles (prefill_producer.cuh), and two consumers share out the queries.
// Barriers. A stage's `full` counts the producers and their copies; its `empty` counts the consumer warps.
// Around it. Kernels before it build the heads, and may widen an FP8 cache. One after it merges split contexts.
#include "backend/gpu/kernels/attention/prefill_consumer.cuh"
#include "backend/gpu/kernels/attention/prefill_producer.cuh"
#include "backend/gpu/kernels/attention/widen_pages.cuh"

namespace halfweight::gpu {
namespace {

constexpr int kThreads = (kConsumerWarps + kProducerWarps) * kWarpSize;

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
  if (const int stage = warp_index(); stage < Tile<D>::kStages && lane_index() == 0) {
    init_barrier(TileRing<D>().full(stage), full_arrivals(args.cache_type));
    init_barrier(TileRing<D>().empty(stage), kConsumerWarps);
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
                            WidenArguments{static_cast<const AttentionArguments&>(args), args.list.counts, copy});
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
