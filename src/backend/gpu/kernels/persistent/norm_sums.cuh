// How the blocks of the persistent kernel agree on the sums of a norm.
#pragma once

#include "backend/gpu/kernels/norm/normalize.cuh"
#include "backend/gpu/kernels/persistent/block.cuh"
#include "backend/gpu/kernels/sync/barrier.cuh"

namespace halfweight::gpu::persistent {

/// The mailbox for one part's share of a token's sum. Each part has cache lines of its own: all blocks poll them, and a
/// line that many SMs write while it is polled takes a microsecond longer to settle.
__device__ inline float* sum_box(const Task& task, int which, int part, int token) {
  return task.sums + (((which * task.across) + part) * kLineFloats) + token;
}

/// The sums over the warps that share a token. Every warp posts its part, and reads them all.
struct GridSums {
  const Task& task;
  int token;
  int own_part;
  bool defers_scale;

  __device__ GridSums(const Task& of, int row, int part)
      : task(of), token(row), own_part(part), defers_scale(of.defers_scale) {}

  __device__ void post(int which, float part) const {
    if (lane_index() == 0) send_exact(sum_box(task, which, own_part, token), part);
  }

  __device__ float total(int which, float part) const {
    post(which, part);
    float sum = 0;
#pragma unroll 1
    for (int i = lane_index(); i < task.across; i += kWarpSize) sum += receive_exact(sum_box(task, which, i, token));
    return warp_total(sum);
  }
};

/// In each block's shared memory: the scales that a norm has deferred. One set serves every task, since the next norm's
/// sums depend on all that was scaled by the last. No barrier orders that reuse, so the accesses are relaxed ones.
class DeferredScales {
 public:
  /// Every thread calls it, before a block barrier.
  __device__ void init() {
    init_barriers<kWarps>(known_, kMaxTasks, [](int) { return kGatherWarps; });
  }

  /// The prologues' warpgroup calls it to add up the sums of squares, which arrive when x does. `await` waits until
  /// they are worth a look. A warp takes two tokens, and a lane loads two parts of each at once.
  template <typename Await>
  __device__ __forceinline__ void gather(const Task& task, int index, const Await& await) {
    const int token = 2 * warp_index();
    const float share = channel_share(task.norm);
    await();
    float2 squares{};
#pragma unroll 1
    for (int first = 0; first < task.across && token < task.down; first += 2 * kWarpSize) {
      uint4 parts[1] = {};
      const auto look = [&](u32& to, int part, int row) {
        peek(to, reinterpret_cast<const u32*>(sum_box(task, 1, part, row)), part < task.across && row < task.down);
      };
      const int part = first + lane_index();
      for (Deadline deadline;; deadline.check()) {
        look(parts[0].x, part, token), look(parts[0].y, part, token + 1);
        look(parts[0].z, part + kWarpSize, token), look(parts[0].w, part + kWarpSize, token + 1);
        if (__all_sync(kAllLanes, all_arrived(parts)) != 0) break;
      }
      squares.x += __uint_as_float(parts[0].x) + __uint_as_float(parts[0].z);
      squares.y += __uint_as_float(parts[0].y) + __uint_as_float(parts[0].w);
    }
    squares = {warp_total(squares.x), warp_total(squares.y)};
    const float scale = norm_scale((lane_index() == 0 ? squares.x : squares.y) * share, task.norm.epsilon);
    if (lane_index() < 2) store_relaxed(shared_address(&scales_[token + lane_index()]), scale);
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
  static constexpr int kGatherWarps = kPersistentTile.tokens / 2;
  static_assert(kGatherWarps == kPrologueWarps);

  u64 known_[kMaxTasks];
  float scales_[kPersistentTile.tokens];
};

}  // namespace halfweight::gpu::persistent
