// How a block of fused_experts.cu gets the step's choices, its tokens, and the activations of the other blocks.
#pragma once

#include "backend/gpu/kernels/experts/fused_block.cuh"

namespace halfweight::gpu::fused {

/// The values in a 16-byte access.
inline constexpr int kPiece = sizeof(uint4) / sizeof(Half);

/// All threads of the block call it, before a block barrier. It does what does not depend on the routing.
__device__ inline void prepare_list(const Arguments& args, ChunkList& chunks) {
  const RoutingShape& shape = args.shape;
  const auto thread = static_cast<int>(threadIdx.x);
  static_assert(kMostExperts <= kThreads);
  if (thread < shape.experts) chunks.chosen_by[thread] = 0;
  if (thread < shape.choices()) {
    *reinterpret_cast<uint4*>(chunks.choices[thread]) = {~0U, ~0U, ~0U, ~0U};
    chunks.tokens[thread] = thread / shape.chosen;
    chunks.terms[thread] = (thread % shape.chosen * shape.tokens) + (thread / shape.chosen);
  }
}

__device__ inline u32* own_inbox(const Arguments& args) {
  return row_at(args.handover.inboxes, blockIdx.x, kInboxWords);
}

/// One warp awaits the choices, and lists the chunks in the order of their first choices.
__device__ inline void list_chunks(const Arguments& args, Block& block) {
  constexpr int kRounds = kInboxWords / kWarpSize;
  ChunkList& chunks = block.chunks;
  const int lane = lane_index();
  const int choices = args.shape.choices();
  if (args.shape.tokens == 1) {
    // No two choices have the same expert.
    u32 expert = 0;
    for (Deadline deadline;; deadline.check()) {
      peek(expert, own_inbox(args) + lane, lane < choices);
      if (__all_sync(kAllLanes, expert != kEmptyWord)) break;
    }
    chunks.experts[lane] = expert, chunks.choices[lane][0] = lane;
    return arrive_as_warp(block.barriers.listed);
  }

  u32 experts[kRounds];
#pragma unroll
  for (u32& expert : experts) expert = kNoExpert;
  for (Deadline deadline;; deadline.check()) {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < kRounds; ++i)
      peek(experts[i], own_inbox(args) + (i * kWarpSize) + lane, (i * kWarpSize) + lane < choices);
#pragma unroll
    for (const u32 expert : experts) largest = max(largest, expert);
    if (__all_sync(kAllLanes, largest != kEmptyWord)) break;
  }
  int count = 0;
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    if (i * kWarpSize >= choices) break;
    const int choice = (i * kWarpSize) + lane;
    const bool exists = experts[i] != kNoExpert;
    const u32 expert = exists ? experts[i] : 0;
    const u32 own = exists ? 1U << chunks.tokens[choice] : 1;
    if (exists) atomicOr(&chunks.chosen_by[expert], own);
    sync_warp();
    const int rank = __popc(chunks.chosen_by[expert] & (own - 1));
    const bool starts = exists && rank % kChunkRows == 0;
    const u32 starters = __ballot_sync(kAllLanes, starts);
    std::uint8_t& number = chunks.numbers[expert][rank / kChunkRows];
    if (starts) {
      const int chunk = count + __popc(starters & ((1U << lane) - 1));
      chunks.experts[chunk] = expert, number = chunk;
    }
    sync_warp();
    if (exists) chunks.choices[number][rank % kChunkRows] = choice;
    count += __popc(starters);
  }
  if (lane == 0) chunks.count = count;
  arrive_as_warp(block.barriers.listed);
}

/// The warp of `list_chunks` calls it.
__device__ inline void empty_inbox(const Arguments& args, Block& block) {
#pragma unroll 1
  for (int choice = lane_index(); choice < args.shape.choices(); choice += kWarpSize) {
    send(own_inbox(args) + choice, kEmptyWord);
  }
  __threadfence();
  arrive_as_warp(block.barriers.emptied);
}

/// The `kTokenWarps` await the kernel before, and fetch the tokens and the choices' weights. A bulk copy would queue
/// behind the first tiles.
__device__ inline void fetch_tokens(const Arguments& args, Block& block, u32 input) {
  const Stack& up = args.stacks[kUp];
  const auto thread = static_cast<int>(threadIdx.x);
  const int row_bytes = input_row_bytes(up.matrix.tiles_per_row);
  await_inputs();
#pragma unroll 1
  for (int column = thread * kPiece; column < up.matrix.tiles_per_row * format::kTileColumns;
       column += kTokenWarps * kWarpSize * kPiece) {
    // The last column of tiles may reach past the tokens' pitch.
    const bool exists = column < up.input_pitch;
#pragma unroll 1
    for (int token = 0; token < args.shape.tokens; ++token) {
      copy_16(input + (token * row_bytes) + (column * sizeof(Half)),
              row_at(args.x, token, up.input_pitch) + (exists ? column : 0), exists ? sizeof(uint4) : 0);
    }
  }
  if (4 * thread < args.shape.choices()) {
    copy_16(shared_address(&block.chunks.weights[4 * thread]), args.weights + (4 * thread), sizeof(float4));
  }
  arrive_after_copies(shared_address(&block.barriers.has_input[kUp]));
}

/// The rows that each chunk has in the second GEMM's input.
__device__ inline int rows_per_chunk(const Arguments& args) { return min(args.shape.tokens, kChunkRows); }

/// The first chunk that the block has tiles of in the second GEMM.
__device__ inline int first_down_chunk(const Arguments& args, int chunks) {
  const Stack& down = args.stacks[kDown];
  return static_cast<int>(static_cast<u32>(share_of(down, chunks, 0).first) / down.expert_tiles);
}

/// The producer warps replace the tokens with the activations of the block's chunks, as those arrive.
__device__ inline void fetch_activations(const Arguments& args, Block& block, int chunks, u32 input, int worker) {
  constexpr int kAtOnce = 4;
  const Stack& down = args.stacks[kDown];
  const int lane = lane_index();
  const int first_chunk = first_down_chunk(args, chunks);
  const int last_tile = share_of(down, chunks, kWorkers - 1).last;
  const bool has_tiles = share_of(down, chunks, 0).first < last_tile;
  // A lane looks up each row of those chunks.
  const int chunk = first_chunk + (lane / kChunkRows);
  const u32 choice =
      has_tiles && chunk * down.expert_tiles < last_tile ? block.chunks.choices[chunk][lane % kChunkRows] : kNoChoice;
  const u32 row = input + (((lane / kChunkRows * rows_per_chunk(args)) + (lane % kChunkRows)) *
                           input_row_bytes(down.matrix.tiles_per_row));
  u32 rows = __ballot_sync(kAllLanes, choice != kNoChoice);
  await_once(block.barriers.has_input[kUp]);
  await_once(block.barriers.frees_input);

  while (rows != 0) {
    const Half* from[kAtOnce];
    u32 to[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i, rows &= rows - 1) {
      const int owner = __ffs(static_cast<int>(rows)) - 1;
      from[i] = row_at(args.handover.activations, from_lane(choice, owner), down.input_pitch);
      to[i] = rows != 0 ? from_lane(row, owner) : 0;
    }
#pragma unroll 1
    for (int column = ((worker * kWarpSize) + lane) * kPiece; column < down.matrix.tiles_per_row * format::kTileColumns;
         column += kWorkers * kWarpSize * kPiece) {
      uint4 pieces[kAtOnce] = {};
      for (Deadline deadline;; deadline.check()) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          peek(pieces[i], reinterpret_cast<const uint4*>(from[i] + column), to[i] != 0 && column < down.input_pitch);
        }
        if (all_arrived(pieces)) break;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (to[i] != 0) shared_at<uint4>(to[i] + (column * sizeof(Half))) = pieces[i];
      }
    }
    sync_warp();
  }
  arrive_as_warp(block.barriers.has_input[kDown]);
}

}  // namespace halfweight::gpu::fused
