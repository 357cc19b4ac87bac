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

template <typename K>
__global__ void __maxnreg__(K::kRegisters) multiply(const __grid_constant__ Arguments args) {
  extern __shared__ std::uint8_t ring_memory[];
  __shared__ RingControl control;
  release_next_kernel();
  init_ring<K>(args, control);
  const int first = args.schedule.first_item(own_split());
  const int last = args.schedule.first_item(own_split() + 1);
  const int warp = warp_index();
  const Ring<K> ring(args, uniform(round_up<u32>(shared_address(ring_memory), kSwizzleGroupBytes)),
                     uniform(shared_address(&control)));
  __syncthreads();
  if constexpr (K::kPairs) {
    if (is_paired<K>(args)) meet_cluster();
  }

  if (warp >= K::kConsumerWarps) {
    if constexpr (K::kWide) shrink_registers<K::kGroups == 4 ? 32 : 40>();
    produce<K>(args, args.x, ring, first, last, warp - K::kConsumerWarps);
  } else {
    if constexpr (K::kWide) grow_registers<K::kGroups == 4 ? 112 : 232>();
    consume<K>(args, ring, first, last, warp, [](auto& /*values*/) {});
  }
  if constexpr (K::kPairs) {
    if (is_paired<K>(args)) sync_warp(), meet_cluster();  // The other block still signals this one's barriers.
  }
}

// With few tokens the ring takes no more than this, which leaves room on the SM for decode attention.
constexpr int kNarrowRingBytes = 144 * 1024;
// Left free for the blocks of the next kernel, each of which needs 1 KB to wait beside this one.
constexpr int kSpareBytes = 4 * 1024;

template <typename K>
void launch_as(const PackedMatrix& matrix, const FlatProblem& problem, Stream stream) {
  constexpr int kOtherBytes = kSwizzleGroupBytes + format::kTileOverread + K::kScratchBytes;
  const int item_bytes = K::kGroups * most_room(matrix.mean_tile());
  const int least_pool = K::kFewestTiles * most_room(matrix.largest_tile);
  const auto needed = [&](int stages) { return (stages * K::kXBytes) + std::max(least_pool, stages * item_bytes); };
  int available = stream.device().shared_bytes - kOtherBytes - int{sizeof(RingControl)};
  if (K::kOnHopper && needed(kEarlyStages) <= available - kSpareBytes) available -= kSpareBytes;
  if (K::kTokens <= 16) available = std::min(available, std::max(kNarrowRingBytes, needed(3) + item_bytes));

  Arguments args{work_for(matrix, problem), describe_input(problem.x, problem.tokens, matrix.columns, K::kTokens)};
  args.stages = kMaxStages;
  while (args.stages > kEarlyStages && needed(args.stages) > available) --args.stages;
  args.pool_bytes = available - (args.stages * K::kXBytes);
  if (args.pool_bytes < least_pool) throw Error("this GPU has too little shared memory for the matrix's tiles");
  // This takes over half of an SM's shared memory. If two blocks fitted, some SMs would get two and others none.
  launch<multiply<K>>({.blocks = dim3(args.schedule.chunks, args.schedule.splits),
                       .threads = K::kThreads,
                       .shared_bytes = static_cast<std::size_t>(available + kOtherBytes),
                       .cluster = is_paired<K>(args) ? 2U : 1U},
                      stream, args);
}

template <format::Codec C, DType T, std::size_t Index = 0>
void launch_from(const PackedMatrix& matrix, const FlatProblem& problem, Stream stream) {
  if constexpr (Index < kFlatTiles.size()) {
    constexpr FlatTile kTile = kFlatTiles[Index];
    if constexpr (kTile.suits(C, kKernelSet)) {
      if (kTile.makes(problem.schedule))
        return launch_as<Config<Decoding<C.mask, C.values, T>, kTile>>(matrix, problem, stream);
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
  with_dtype<kCodec>(matrix, [&]<format::Codec C, DType T>() { flat::launch_from<C, T>(matrix, problem, stream); });
}

}  // namespace halfweight::gpu
