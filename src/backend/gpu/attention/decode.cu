// Decode attention as a kernel of its own. The tokens of a draft are decoded like those of as many requests, once a
// kernel before has cached their keys and values for each other.
#include "backend/gpu/attention/decode.cuh"

namespace halfweight::gpu {
namespace {

struct Arguments : AttentionArguments {
  /// Off once `cache_heads` has done it: other blocks are reading those entries.
  bool writes_cache;
};

/// It never releases, since `decode` reads the cache before it awaits.
template <DType T, int D>
__global__ void __launch_bounds__(kHeadThreads) cache_heads(const __grid_constant__ AttentionArguments args) {
  __shared__ HeadVectors<D> vectors;
  const DecodeItem item = args.tables.decode_items[blockIdx.y];
  if (item.split + 1 != item.splits) return;
  Team team(args.shape, static_cast<int>(blockIdx.x) * args.shape.teams_per_group());
  team.heads = 0;
  Half* const key = cached_key(args, item.token, item.token.position, team.kv_head);
  HeadBuilder<T, D, kQkvDepth<D>> builder(args, vectors, team, item.row, item.token.position, key);
  await_inputs();
  builder.finish();
  __threadfence();
}

// The registers are those that the flat GEMM leaves free on an SM.
template <DType T, int D, bool Unified>
__global__ void __maxnreg__(D <= 128 ? 152 : 232) decode(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(kBankBytes) uint4 rings[];
  __shared__ DecodeMemory<D> memory;
  release_next_kernel();
  const Piece piece{static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.y), static_cast<int>(gridDim.y)};
  attend_item<T, D, Unified, false>(args, piece, args.writes_cache, memory, shared_address(rings),
                                    [] { await_inputs(); });
}

}  // namespace

void launch_decode_attention(const AttentionArguments& args, const StepShape& step, cudaStream_t stream) {
  if (step.decode_rows == 0) return;
  with_head_type(args, [&]<DType T, int D>() {
    static_assert(sizeof(Partial<D>) == HeadShape{.head_dim = D}.partial_floats() * sizeof(float));
    std::size_t shared_bytes = std::size_t{kHeadWarps} * PageRing<D>::kBytes;
    // Where three blocks fit, dependent launch gives some SMs three of one grid and others one.
    if (D == 128 && args.shape.teams() * step.decode_items > device_info().multiprocessors) {
      shared_bytes = std::max(shared_bytes, (device_info().shared_bytes / 3) - sizeof(DecodeMemory<D>));
    }
    const Grid grid{
        .blocks = dim3(args.shape.teams(), step.decode_items), .threads = kHeadThreads, .shared_bytes = shared_bytes};
    if (step.verifies) {
      launch<cache_heads<T, D>>({.blocks = dim3(args.shape.kv_heads, step.decode_items), .threads = kHeadThreads},
                                stream, args);
    }
    const Arguments whole{args, !step.verifies};
    if (args.unified_softmax) return launch<decode<T, D, true>>(grid, stream, whole);
    launch<decode<T, D, false>>(grid, stream, whole);
  });
}

}  // namespace halfweight::gpu
