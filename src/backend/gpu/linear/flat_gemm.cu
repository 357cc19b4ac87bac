#include "backend/gpu/linear/flat_gemm.h"

#include <algorithm>
#include <bit>

#include "backend/gpu/linear/flat_gemm.cuh"

namespace halfweight::gpu {
namespace {

// Leaves an SM's other shared memory to decode attention.
constexpr int kNarrowRingBytes = 144 * 1024;
constexpr int kMinChunkTokens = 8;
constexpr int kMaxChunkTokens = 256;

CUtensorMap map_input(const Half* x, int tokens, int columns, int chunk_tokens) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "starting up");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t size[] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(tokens)};
  const cuuint64_t pitch[] = {pitch_of(columns) * sizeof(Half)};
  const cuuint32_t box[] = {flat::kBoxColumns, static_cast<cuuint32_t>(chunk_tokens)};
  const cuuint32_t stride[] = {1, 1};
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<Half*>(x), size, pitch, box,
                                 stride, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(static_cast<cudaError_t>(status), "describing activations");
  return map;
}

template <typename K>
void launch_as(flat::Arguments args, cudaStream_t stream) {
  const int stage_bytes = K::kXBytes + (K::kGroups * args.slot_bytes);
  constexpr int kSlack = kSwizzleGroupBytes + format::kTileOverread;
  const int available = device_info().shared_bytes - kSlack - flat::kBarriersBytes;
  const int wanted = K::kTokens <= 16 ? std::max(3, kNarrowRingBytes / stage_bytes) : flat::kMaxStages;
  args.stages = std::min({wanted, available / stage_bytes, flat::kMaxStages});
  // Over half an SM's: where two blocks fit, dependent launch gives some SMs two of one grid and others none.
  const std::size_t shared_bytes =
      std::max((args.stages * stage_bytes) + kSlack, (device_info().shared_bytes / 2) + 1024);
  launch<flat::multiply<K>>({.blocks = args.split.blocks, .threads = K::kThreads, .shared_bytes = shared_bytes}, stream,
                            args);
}

template <format::Codec C, DType T, int Tokens = kMinChunkTokens>
void launch_for_chunk(const flat::Arguments& args, cudaStream_t stream) {
  if constexpr (Tokens < kMaxChunkTokens) {
    if (args.split.chunk_tokens > Tokens) return launch_for_chunk<C, T, 2 * Tokens>(args, stream);
  }
  launch_as<flat::Config<C, T, Tokens>>(args, stream);
}

}  // namespace

StreamK split_flat(const PackedMatrix& matrix, int tokens) {
  StreamK split;
  split.chunk_tokens = std::clamp(static_cast<int>(std::bit_ceil<unsigned>(tokens)), kMinChunkTokens, kMaxChunkTokens);
  split.band_rows = flat::groups_for(split.chunk_tokens) * format::kTileRows;
  split.chunks = ceil_div(tokens, split.chunk_tokens);
  split.items_per_panel = matrix.view().tiles_per_row;
  split.items = ceil_div(matrix.rows, split.band_rows) * split.chunks * split.items_per_panel;
  split.blocks = std::min(split.items, device_info().multiprocessors);
  return split;
}

void launch_flat(const PackedMatrix& matrix, const Half* x, int tokens, const StreamK& split, float* partials,
                 cudaStream_t stream) {
  const flat::Arguments args{.x = map_input(x, tokens, matrix.columns, split.chunk_tokens),
                             .matrix = matrix.view(),
                             .split = split,
                             .partials = partials,
                             .tokens = tokens,
                             .slot_bytes = round_up(matrix.largest_tile, 128)};
  with_codec(matrix, [&]<format::Codec C, DType T>() { launch_for_chunk<C, T>(args, stream); });
}

}  // namespace halfweight::gpu
