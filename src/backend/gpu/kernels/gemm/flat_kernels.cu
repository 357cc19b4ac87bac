// From a tile to its kernel. The build compiles this once for each kernel set and codec.

#include <algorithm>
#include <stdexcept>

#include "backend/gpu/kernels/gemm/flat_gemm.cuh"

namespace halfweight::gpu {
namespace flat {
namespace {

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
