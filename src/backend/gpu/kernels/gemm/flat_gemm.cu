// The flat GEMM on tensor cores, and Hopper's GEMV on the same pipeline: tokens times a packed matrix. The build
// compiles this once for each kernel set and codec.
//
// The weights are the tensor core's A operand and go from shared memory through the decoder straight into registers.
// The tokens are its N dimension, so they pad to 8, not 64. Work is divided as `StreamK` describes, one block an SM.
//
// - Warps. Each consumer warpgroup owns one tile of every item. The kernel set's producer warps follow them.
// - Shared memory. The decoders' scratch; for each stage of a ring, an item's columns of x as two swizzled boxes; and a
//   pool for the stages' tiles.
// - Barriers. A stage's `full` counts the producers and their copies; its `empty` counts consumer warps.
// - Dependent launch. Only the producer awaits the previous kernel. Consumers write nothing before x has arrived.
#include <stdexcept>

#include "backend/gpu/kernels/gemm/flat_consumer.cuh"
#ifdef HALFWEIGHT_AMPERE
#include "backend/gpu/kernels/gemm/flat_producer_ampere.cuh"
#else
#include "backend/gpu/kernels/gemm/flat_producer_hopper.cuh"
#endif

namespace halfweight::gpu {
namespace flat {
namespace {

struct Arguments : Work {
  Input x;
};

/// `K` for a matrix whose records hold only scales, as most int4 matrices' do. Its decoder has no branch, which saves a
/// few percent of the little time that an item of such tiles takes.
template <typename K>
struct WithScalesOnly : K {
  struct Decoder : K::Decoder {
    __device__ __forceinline__ Decoder(u32 tile, int strip, u32 scratch, format::GroupLayout layout)
        : K::Decoder(tile, strip, scratch, {format::GroupFields::kScales, layout.records, layout.mask}) {}
  };
};

template <typename K>
__global__ void __maxnreg__(K::kRegisters) multiply(const __grid_constant__ Arguments args) {
  extern __shared__ std::uint8_t ring_memory[];
  __shared__ RingControl control;
  __builtin_assume(threadIdx.x < K::kThreads);  // Or all that follows from it is computed as if it could be negative.
  release_next_kernel();
  init_ring<K>(control);
  const int first = args.schedule.first_item(own_split());
  const int last = args.schedule.first_item(own_split() + 1);
  const int warp = warp_index();
  const Ring<K> ring(args, uniform(round_up<u32>(shared_address(ring_memory), kSwizzleGroupBytes)),
                     uniform(shared_address(&control)));
  __syncthreads();

  if (warp >= K::kConsumerWarps) {
    if constexpr (K::kWide) shrink_registers<K::kGroups == 4 ? 32 : 40>();
    produce<K>(args, args.x, ring, first, last, warp - K::kConsumerWarps);
  } else {
    if constexpr (K::kWide) grow_registers<K::kGroups == 4 ? 112 : 232>();
    consume<K>(args, ring, first, last, warp, [](auto& /*values*/) {});
  }
}

template <typename K>
void launch_as(const PackedMatrix& matrix, const FlatProblem& problem, Stream stream) {
  Arguments args{work_for(matrix, problem), describe_input(problem.x, problem.tokens, matrix.columns, K::kTokens)};
  const std::size_t shared_bytes = size_ring<K>(matrix, stream.device(), K::kTokens <= 16, args);
  // This takes over half of an SM's shared memory. If two blocks fitted, some SMs would get two and others none.
  launch<multiply<K>>({.blocks = dim3(args.schedule.chunks, args.schedule.splits),
                       .threads = K::kThreads,
                       .shared_bytes = shared_bytes},
                      stream, args);
}

template <format::Codec C, DType T, std::size_t Index = 0>
void launch_from(const PackedMatrix& matrix, const FlatProblem& problem, Stream stream) {
  if constexpr (Index < kFlatTiles.size()) {
    constexpr FlatTile kTile = kFlatTiles[Index];
    if constexpr (kTile.suits(C, kKernelSet)) {
      using K = Config<Decoding<C.mask, C.values, T>, kTile>;
      if constexpr (C.values == format::ValueCode::kInt4 && K::kWaitsOnce && kTile.tokens >= 16) {
        if (kTile.makes(problem.schedule) && matrix.group_layout.fields == format::GroupFields::kScales) {
          return launch_as<WithScalesOnly<K>>(matrix, problem, stream);
        }
      }
      if (kTile.makes(problem.schedule)) return launch_as<K>(matrix, problem, stream);
    }
    launch_from<C, T, Index + 1>(matrix, problem, stream);
  } else {
    throw std::logic_error("the codec has no kernel for the tile");
  }
}

}  // namespace
}  // namespace flat

constexpr format::Codec kCodec = format::find_codec(HALFWEIGHT_CODEC).value();

template <>
void launch_flat<kKernelSet, kCodec>(const PackedMatrix& matrix, const FlatProblem& problem, Stream stream) {
  if constexpr (kKernelSet == KernelSet::kHopper) {
    if (problem.schedule.is_wide) return launch_wide(matrix, problem, stream);
  }
  with_dtype<kCodec>(matrix, [&]<format::Codec C, DType T>() { flat::launch_from<C, T>(matrix, problem, stream); });
}

}  // namespace halfweight::gpu
