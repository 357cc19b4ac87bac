// What the warps of fused_experts.cu share: the kernel's arguments, and a block's shared memory.
#pragma once

#include "backend/gpu/kernels/common/ptx/box_store.cuh"
#include "backend/gpu/kernels/experts/fused_experts.h"
#include "backend/gpu/kernels/gemm/decoder.cuh"
#include "backend/gpu/kernels/sync/barrier.cuh"
#include "backend/gpu/kernels/sync/mailbox.cuh"

namespace halfweight::gpu::fused {

inline constexpr int kConsumerWarps = kWorkers * format::kStrips;
inline constexpr int kThreads = (kConsumerWarps + kWorkers) * kWarpSize;
/// The consumer warps that first fetch the tokens. The one after them first lists the chunks.
inline constexpr int kTokenWarps = 8;
/// The two GEMMs.
inline constexpr int kUp = 0;
inline constexpr int kDown = 1;
inline constexpr int kGemms = 2;
/// In place of a choice, for a row that a chunk lacks.
inline constexpr u32 kNoChoice = 0xFFFF;
/// The most experts that `launch_norm_and_choose` takes.
inline constexpr int kMostExperts = kMaxRouterTiles * format::kTileRows;
static_assert(kInboxWords <= 256 && kMaxTokens <= 32, "a choice or chunk must fit a byte, and the tokens a mask");

/// One GEMM's stack of experts.
struct Stack {
  TileView matrix;
  const float* bias;
  int expert_tile_rows;
  int expert_tiles;
  /// The pitches of the GEMM's input, and of one expert's result.
  int input_pitch;
  int pitch;
};

struct Arguments : FusedExperts {
  Stack stacks[kGemms];
};

/// The choices of the step, numbered as [token][slot], and sorted into chunks.
struct ChunkList {
  /// Use `count_chunks`.
  int count;
  std::uint16_t experts[kInboxWords];
  alignas(uint4) std::uint16_t choices[kInboxWords][kChunkRows];
  /// For each choice: its token, and its `Term`.
  std::uint8_t tokens[kInboxWords];
  std::uint8_t terms[kInboxWords];
  alignas(float4) float weights[kInboxWords];
  /// For each expert, while the list is made: a bit for each token that has chosen it, and the numbers of its chunks.
  u32 chosen_by[kMostExperts];
  std::uint8_t numbers[kMostExperts][kMaxTokens / kChunkRows];
};

/// Each but the rings' has one phase.
struct Barriers {
  u64 full[kWorkers][kMaxStages];
  u64 empty[kWorkers][kMaxStages];
  /// A worker has left its sums in `Block::sums`.
  u64 summed[kGemms][kWorkers];
  /// The GEMM's input is in shared memory.
  u64 has_input[kGemms];
  /// No warp reads the first GEMM's input any more.
  u64 frees_input;
  /// The `ChunkList` is complete.
  u64 listed;
  /// The block's inbox is empty again, for all the GPU to see.
  u64 emptied;
};

struct Block {
  Barriers barriers;
  /// The shared address of each stage's tile, which is there once the stage is full.
  u32 tiles[kWorkers][kMaxStages];
  ChunkList chunks;
  /// The sums of each worker but the first, for a row of tiles that an earlier worker starts.
  float4 sums[kWorkers - 1][kTileThreads];
};
static_assert(sizeof(Block) <= kStaticBytes);

__device__ inline void await_once(const u64& barrier) { await_phase<true>(shared_address(&barrier), 0); }

/// A whole warp calls it, and counts as one arrival.
__device__ inline void arrive_as_warp(const u64& barrier) {
  sync_warp();
  if (lane_index() == 0) arrive(shared_address(&barrier));
}

/// With one token the count is known, so a warp works out its share while the routing still runs.
__device__ inline int count_chunks(const Arguments& args, const Block& block) {
  if (args.shape.tokens == 1) return args.shape.chosen;
  await_once(block.barriers.listed);
  return uniform(block.chunks.count);
}

/// `worker` counts from the block's first.
__device__ inline Share share_of(const Stack& stack, int chunks, int worker) {
  return {chunks * stack.expert_tiles, static_cast<int>(gridDim.x) * kWorkers,
          (static_cast<int>(blockIdx.x) * kWorkers) + worker};
}

/// A warp's position in its worker's ring.
class Ring {
 public:
  __device__ Ring(const Arguments& args, Block& block, int worker)
      : stages_(args.layout.stages),
        full_(shared_address(block.barriers.full[worker])),
        tiles_(shared_address(block.tiles[worker])) {}

  __device__ int stage() const { return stage_; }
  __device__ u32 parity() const { return parity_; }
  __device__ u32 full() const { return full_ + (stage_ * kBarrierBytes); }
  __device__ u32 empty() const { return full() + offsetof(Barriers, empty); }
  __device__ u32& tile() const { return shared_at<u32>(tiles_ + (stage_ * sizeof(u32))); }

  /// The place of an earlier tile, which is no further back than the ring is long.
  __device__ Ring back(int tiles) const {
    Ring earlier = *this;
    earlier.stage_ -= tiles;
    if (earlier.stage_ < 0) earlier.stage_ += stages_, earlier.parity_ ^= 1U;
    return earlier;
  }

  __device__ void advance() {
    if (++stage_ == stages_) stage_ = 0, parity_ ^= 1U;
  }

 private:
  int stages_;
  u32 full_;
  u32 tiles_;
  int stage_ = 0;
  u32 parity_ = 0;
};

}  // namespace halfweight::gpu::fused
