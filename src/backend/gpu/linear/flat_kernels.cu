// From a tile to its kernel. The build compiles this once for each codec and type, so that those compile side by side.

#include <algorithm>
#include <stdexcept>

#include "backend/gpu/linear/flat_gemm.cuh"

namespace halfweight::gpu::flat {
namespace {

// Leaves an SM's other shared memory to decode attention.
constexpr int kNarrowRingBytes = 144 * 1024;

template <typename K>
void launch_as(Arguments args, cudaStream_t stream) {
  const int stage_bytes = K::kXBytes + (K::kGroups * args.slot_bytes);
  constexpr int kOtherBytes = kSwizzleGroupBytes + format::kTileOverread + K::kScratchBytes;
  const int available = device_info().shared_bytes - kOtherBytes - kBarriersBytes;
  const int wanted = K::kTokens <= 16 ? std::max(3, kNarrowRingBytes / stage_bytes) : kMaxStages;
  args.stages = std::min({wanted, available / stage_bytes, kMaxStages});
  if (args.stages < kEarlyStages) throw Error("this GPU has too little shared memory for the matrix's tiles");
  // Over half an SM's: where two blocks fit, dependent launch gives some SMs two of one grid and others none.
  const std::size_t shared_bytes =
      std::max((args.stages * stage_bytes) + kOtherBytes, (device_info().shared_bytes / 2) + 1024);
  launch<multiply<K>>({.blocks = dim3(args.split.chunks, args.split.runs),
                       .threads = K::kThreads,
                       .shared_bytes = shared_bytes,
                       .cluster = is_paired<K>(args) ? 2U : 1U},
                      stream, args);
}

template <format::Codec C, DType T, std::size_t Index = 0>
void launch_from(const Arguments& args, cudaStream_t stream) {
  if constexpr (Index < kFlatTiles.size()) {
    constexpr FlatTile kTile = kFlatTiles[Index];
    if constexpr (kTile.suits(C)) {
      if (args.split.chunk_tokens == kTile.tokens && args.split.band_rows == kTile.groups * format::kTileRows) {
        return launch_as<Config<C, T, kTile>>(args, stream);
      }
    }
    launch_from<C, T, Index + 1>(args, stream);
  } else {
    throw std::logic_error("the codec has no kernel for the tile");
  }
}

}  // namespace

template <format::Codec C, DType T>
void launch_kernel(const Arguments& args, cudaStream_t stream) {
  launch_from<C, T>(args, stream);
}

template void launch_kernel<format::Codec::HALFWEIGHT_CODEC, DType::HALFWEIGHT_DTYPE>(const Arguments&, cudaStream_t);

}  // namespace halfweight::gpu::flat
