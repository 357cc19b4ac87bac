// The way of the warps that move tiles through their block's items: a round of up to eight at a time, task after task.
#pragma once

#include "backend/gpu/kernels/gemm/flat_pool.cuh"
#include "backend/gpu/kernels/persistent/block.cuh"

namespace halfweight::gpu::persistent {

using TileFetch = flat::Fetch<Any>;

struct Round {
  int task = -1;
  int first = 0;
  /// The end of the block's items of the task.
  int last = 0;

  /// After the last round, `task` is the count of tasks.
  __device__ __forceinline__ void advance(const Arguments& args) {
#pragma unroll 1
    for (first += TileFetch::kRound; first >= last && ++task < args.count;) {
      const Split split(args.tasks[task].gemm.schedule);
      first = split.first, last = split.last;
    }
  }
  __device__ const flat::Work& gemm(const Arguments& args) const { return args.tasks[min(task, kMaxTasks - 1)].gemm; }
};

/// Calls `visit(matrix, fetch, count)` for each round of `count` items. It looks up a round's tiles while the one
/// before is visited, since their starts may have to come from memory.
template <typename Visit>
__device__ __forceinline__ void for_each_round(const Arguments& args, const Visit& visit) {
  Round next;
  next.advance(args);
  TileFetch next_fetch(next.gemm(args), next.first, next.last);
  sync_warp();
#pragma unroll 1
  while (next.task < args.count) {
    const Round round = next;
    const TileFetch fetch = next_fetch;
    next.advance(args);
    next_fetch = TileFetch(next.gemm(args), next.first, next.last);
    sync_warp();
    visit(round.gemm(args).matrix, fetch, min(round.last - round.first, +TileFetch::kRound));
  }
}

}  // namespace halfweight::gpu::persistent
