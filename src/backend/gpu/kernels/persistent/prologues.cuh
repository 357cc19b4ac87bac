// The warpgroup of the persistent kernel that runs the norms and attention.
//
// Attention takes longer to set up than the qkv GEMM takes to run. It follows the step's tables to the pages, fetches
// those, and works out RoPE and many addresses. None of that depends on the layer's input. So the warpgroup sets it up
// during the MLP of the layer before, and runs the norm that comes between them from within attention's wait.
#pragma once

#include "backend/gpu/kernels/attention/decode.cuh"
#include "backend/gpu/kernels/persistent/block.cuh"
#include "backend/gpu/kernels/persistent/norm_sums.cuh"

namespace halfweight::gpu::persistent {

/// Runs the task's norm, if it has one. The parts are spread over the blocks, since one SM would be slow to load the
/// partial sums of several. The last warp comes first, to leave the first one free for the deferred scales.
template <DType T>
__device__ __forceinline__ void run_norm(const Arguments& args, int index, const Progress& progress,
                                         DeferredScales& scales) {
  const Task& task = args.tasks[index];
  if (task.prologue != Prologue::kNorm) return;
  const auto blocks = static_cast<int>(gridDim.y);
#pragma unroll 1
  for (int piece = ((kHeadWarps - 1 - warp_index()) * blocks) + static_cast<int>(blockIdx.y);
       piece < task.across * task.down; piece += kHeadWarps * blocks) {
    const int token = piece / task.across;
    const int part = piece % task.across;
    GridSums sums(task, token, part);
    normalize<true>(task.norm, token, (part * kPartChannels) + (4 * lane_index()), sums, [&] {
      progress.await(index - 1);
      if (piece == 0) stamp(task.prologue_stamp);
    });
    sync_warp();
  }
  if (T == DType::kBFloat16 && task.defers_scale) scales.gather(task, index, [&] { progress.await(index - 1); });
  sync_heads();
}

/// Calls `visit(piece, work)` for this block's pieces of a task's attention.
template <typename Visit>
__device__ __forceinline__ void for_each_piece(const Task& task, const Visit& visit) {
#pragma unroll 1
  for (auto i = static_cast<int>(blockIdx.y); i < task.across * task.down; i += static_cast<int>(gridDim.y)) {
    visit(i, DecodeWork{.team = i % task.across, .item = i / task.across, .items = task.down});
    sync_heads();  // Without it the compiler treats all of `run_prologues` as divergent, and spills.
  }
}

template <DType T, int D>
__device__ void run_prologues(const Arguments& args, DecodeMemory<D>& memory, u32 rings, const Progress& progress,
                              DeferredScales& scales) {
  int last_attention = 0;
#pragma unroll 1
  for (int i = 0; i < args.count; ++i) {
    bool has_normed = false;
    if (i + 1 < args.count && args.tasks[i + 1].prologue == Prologue::kAttention) {
      const Task& task = args.tasks[i + 1];
      if (last_attention > 0) {
        // The boxes that this block filled for the last layer must be empty before it fills them again.
        const AttentionArguments& last = args.tasks[last_attention].attention;
        for_each_piece(task, [&](int /*piece*/, const DecodeWork& work) {
          DecodeBlock<T, D, true>(last, work, last.tables.decode_items[work.item], 0).await_receipt();
        });
      }
      last_attention = i + 1;
      for_each_piece(task, [&](int piece, const DecodeWork& work) {
        const auto await = [&] {
          if (!has_normed) run_norm<T>(args, i, progress, scales);
          has_normed = true;
          progress.await(i);
          if (piece == 0 && warp_index() == 0) stamp(task.prologue_stamp);
        };
        attend_item<T, D, true, true>(task.attention, work, memory, rings, await);
      });
    }
    if (!has_normed) run_norm<T>(args, i, progress, scales);
  }
}

}  // namespace halfweight::gpu::persistent
