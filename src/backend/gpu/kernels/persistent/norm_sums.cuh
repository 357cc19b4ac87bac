// How the blocks of the persistent kernel agree on the sums of a norm.
#pragma once

#include "backend/gpu/kernels/norm/normalize.cuh"
#include "backend/gpu/kernels/persistent/persistent.h"
#include "backend/gpu/kernels/sync/barrier.cuh"

namespace halfweight::gpu::persistent {

/// The sums over the blocks that share a token. Every warp posts its part, and reads them all.
struct GridSums {
  float* boxes;
  int warp;
  int warps;
  bool defers_scale;

  __device__ GridSums(const Task& task, int token, int slice)
      : boxes(task.sums + task.sum_floats(token)),
        warp((slice * kSliceWarps) + warp_index()),
        warps(task.across * kSliceWarps),
        defers_scale(task.defers_scale) {}

  __device__ float* parts(int which) const { return boxes + (which * warps); }

  __device__ void post(int which, float part) const {
    if (lane_index() == 0) send_exact(parts(which) + warp, part);
  }

  __device__ float total(int which, float part) const {
    post(which, part);
    float sum = 0;
#pragma unroll 1
    for (int i = lane_index(); i < warps; i += kWarpSize) sum += receive_exact(parts(which) + i);
    return warp_total(sum);
  }
};

/// In each block's shared memory: the scales that a norm has deferred. One set serves every task, since the next norm's
/// sums depend on all that was scaled by the last. No barrier orders that reuse, so the accesses are relaxed ones.
class DeferredScales {
 public:
  /// The block's first threads call it, before a block barrier.
  __device__ void init() {
    if (threadIdx.x < kMaxTasks) init_barrier(shared_address(&known_[threadIdx.x]), kSliceWarps);
  }

  /// The prologues' warpgroup calls it to add up the sums of squares, which arrive when x does.
  __device__ __forceinline__ void gather(const Task& task, int index) {
    static_assert(kSliceWarps * sizeof(float) == sizeof(uint4), "a lane loads a slice's parts at once");
    constexpr int kLanes = kSliceWarps * kWarpSize / kPersistentTile.tokens;
    const auto token = static_cast<int>(threadIdx.x) / kLanes;
    const auto* slices = reinterpret_cast<const uint4*>(GridSums(task, token, 0).parts(1));
    const float share = channel_share(task.norm);
    float squares = 0;
#pragma unroll 1
    for (int first = 0; first < task.across; first += kLanes) {
      const int slice = first + (lane_index() % kLanes);
      uint4 parts[1] = {};
      for (Deadline deadline;; deadline.check()) {
        peek(parts[0], slices + slice, token < task.down && slice < task.across);
        if (__all_sync(kAllLanes, all_arrived(parts))) break;
      }
      squares += __uint_as_float(parts[0].x) + __uint_as_float(parts[0].y) + __uint_as_float(parts[0].z) +
                 __uint_as_float(parts[0].w);
    }
    squares = lanes_total<1, kLanes>(squares);
    if (lane_index() % kLanes == 0)
      store_relaxed(shared_address(&scales_[token]), norm_scale(squares * share, task.norm.epsilon));
    sync_warp();
    if (lane_index() == 0) arrive(shared_address(&known_[index]));
  }

  /// Applies a task's scales to a lane's part of `TensorSums`.
  __device__ __forceinline__ void apply(int index, float (&values)[4]) const {
    await_phase(shared_address(&known_[index]), 0);
    const float2 pair = load_relaxed(shared_address(scales_) + (fresh_lane_index() % 4 * sizeof(float2)));
    values[0] *= pair.x, values[1] *= pair.y, values[2] *= pair.x, values[3] *= pair.y;
  }

 private:
  u64 known_[kMaxTasks];
  float scales_[kPersistentTile.tokens];
};

}  // namespace halfweight::gpu::persistent
