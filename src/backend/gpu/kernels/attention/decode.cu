// Decode attention as a kernel of its own, compiled for Hopper and for Ampere. The tokens of a draft are decoded like
// those of as many requests, once an earlier kernel has cached their keys and values for each other.
#include "backend/gpu/kernels/attention/build_heads.cuh"
#include "backend/gpu/kernels/attention/decode.cuh"

namespace halfweight::gpu {
namespace {

constexpr int kFewTurns = 8;

struct Arguments : AttentionArguments {
  /// False if `build_decode_heads` has written the new keys and values, which other blocks may then be reading.
  bool writes_cache;
};

// It takes no more registers than the flat GEMM leaves free, so that the two can share an SM.
template <DType T, int D, bool Unified>
__global__ void __maxnreg__(D <= 128 ? 152 : 232) decode(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(kBankBytes) uint4 rings[];
  __shared__ DecodeMemory<D> memory;
  release_next_kernel();
  const DecodeWork work{static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.y), static_cast<int>(gridDim.y)};
  attend_item<T, D, Unified, false>(args, work, args.writes_cache, memory, shared_address(rings),
                                    [] { await_inputs(); });
}

}  // namespace

template <>
void launch_decode_attention<kKernelSet>(const AttentionArguments& args, const StepShape& step, Stream stream) {
  with_head_type(args, [&]<DType T, int D>() {
    static_assert(sizeof(Partial<D>) == HeadShape{.head_dim = D}.partial_floats() * sizeof(float));
    std::size_t shared_bytes = std::size_t{kHeadWarps} * PageRing<D>::kBytes;
    // Where three blocks fit an SM, dependent launch gives some SMs three and others one. Unless the grid is large
    // enough to even that out, ask for so much shared memory that only two fit.
    const int turns = ceil_div(args.shape.teams() * step.decode_items, stream.device().multiprocessors);
    if (kKernelSet == KernelSet::kHopper && D == 128 && turns > 1 && turns <= kFewTurns) {
      shared_bytes = std::max(shared_bytes, (stream.device().shared_bytes / 3) - sizeof(DecodeMemory<D>));
    }
    const Grid grid{
        .blocks = dim3(args.shape.teams(), step.decode_items), .threads = kHeadThreads, .shared_bytes = shared_bytes};
    if (step.verifies) launch_decode_heads<T, D>(args, step, stream);
    const Arguments whole{args, !step.verifies};
    if (args.unified_softmax) return launch<decode<T, D, true>>(grid, stream, whole);
    launch<decode<T, D, false>>(grid, stream, whole);
  });
}

}  // namespace halfweight::gpu
