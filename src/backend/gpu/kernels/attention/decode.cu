// Decode attention as a kernel of its own, compiled for Hopper and for Ampere.
#include "backend/gpu/kernels/attention/decode.cuh"

namespace halfweight::gpu {
namespace {

constexpr int kFewTurns = 8;

// It takes no more registers than the flat GEMM leaves free, so that the two can share an SM.
template <DType T, int D, bool Unified, CacheType C>
__global__ void __maxnreg__(D <= 128 ? 152 : 232) decode(const __grid_constant__ AttentionArguments args) {
  extern __shared__ __align__(kBankBytes) uint4 rings[];
  __shared__ DecodeMemory<D> memory;
  release_next_kernel();
  const DecodeWork work{static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.y), static_cast<int>(gridDim.y)};
  attend_item<T, D, Unified, false, C>(args, work, memory, shared_address(rings), [] { await_inputs(); });
}

template <DType T, int D, bool Unified, CacheType C>
void launch_decode(const AttentionArguments& args, int items, Stream stream) {
  static_assert(sizeof(Partial<D>) == HeadShape{.head_dim = D}.partial_floats() * sizeof(float));
  std::size_t shared_bytes = std::size_t{kHeadWarps} * PageRing<D, C>::kBytes;
  // Where three blocks fit an SM, dependent launch gives some SMs three and others one. Unless the grid is large
  // enough to even that out, ask for so much shared memory that only two fit.
  const int turns = ceil_div(args.shape.teams() * items, stream.device().multiprocessors);
  if (kKernelSet == KernelSet::kHopper && D == 128 && turns > 1 && turns <= kFewTurns) {
    shared_bytes = std::max(shared_bytes, (stream.device().shared_bytes / 3) - sizeof(DecodeMemory<D>));
  }
  launch<decode<T, D, Unified, C>>(
      {.blocks = dim3(args.shape.teams(), items), .threads = kHeadThreads, .shared_bytes = shared_bytes}, stream, args);
}

}  // namespace

template <>
void launch_decode_attention<kKernelSet>(const AttentionArguments& args, const StepShape& step, Stream stream) {
  launch_span_scales(args, step.rows, false, stream);
  with_head_type(args, [&]<DType T, int D>() {
    if (args.cache_type == CacheType::kFp8)
      return launch_decode<T, D, false, CacheType::kFp8>(args, step.decode_items, stream);
    if (args.unified_softmax) return launch_decode<T, D, true, CacheType::kHalf>(args, step.decode_items, stream);
    launch_decode<T, D, false, CacheType::kHalf>(args, step.decode_items, stream);
  });
}

}  // namespace halfweight::gpu
