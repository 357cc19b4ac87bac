// What the warps of the persistent kernel have in common: their roles, and their way through the tasks and the ring.
#pragma once

#include "backend/gpu/kernels/attention/heads.cuh"
#include "backend/gpu/kernels/common/clock.cuh"
#include "backend/gpu/kernels/gemm/flat_ring.cuh"
#include "backend/gpu/kernels/persistent/persistent.h"

namespace halfweight::gpu::persistent {

/// Stands for any configuration of the flat kernel's parts, where the codec makes no difference.
using Any =
    flat::Config<Decoding<format::Mask::kDense, format::ValueCode::kBits16, DType::kBFloat16>, kPersistentTile, true>;

inline constexpr int kFirstConsumer = kHeadWarps;
inline constexpr int kTileWarp = kFirstConsumer + Any::kConsumerWarps;
inline constexpr int kInputWarps = 3;
inline constexpr int kWarps = kTileWarp + 1 + kInputWarps;
inline constexpr int kThreads = kWarps * kWarpSize;

/// A stage's x lies as the tensor cores' B operands, in slices of 32 columns: [slice][token][lane % 4][register]. One
/// load gives a lane its part of two steps. The lanes of absent tokens do not load, so shared memory serves one or two
/// tokens in a cycle, where `ldmatrix` always takes four. The slices' padding spreads their writers over the banks.
inline constexpr int kSliceColumns = 32;
inline constexpr int kSliceBytes = (kWarpSize + 1) * sizeof(uint4);
static_assert(format::kTileColumns / kSliceColumns * kSliceBytes <= Any::kXBytes);

/// Where the two values from an even column on lie within a stage's x. The next two follow after `sizeof(uint4)`.
__device__ inline u32 pair_of_x(int token, int column) {
  return (column / kSliceColumns * kSliceBytes) + (((4 * token) + (column / 2 % 4)) * sizeof(uint4)) +
         (column / 8 % 4 * sizeof(u32));
}

/// This block's items of a GEMM.
struct Split {
  int first = 0;
  int last = 0;

  __device__ explicit Split(const StreamK& schedule) {
    if (flat::own_split() < schedule.splits)
      first = schedule.first_item(flat::own_split()), last = schedule.first_item(flat::own_split() + 1);
  }
  __device__ bool empty() const { return first == last; }
};

/// A warp's place in the ring, which it keeps from one task to the next.
struct Walker {
  u32 memory;
  u32 control;
  flat::Place place;

  template <typename K>
  __device__ flat::Ring<K> ring(const Task& task) const {
    return {task.gemm, memory, control, place};
  }
};

/// In each block's shared memory: for each task, a barrier that tells when the block has done its part of the GEMM.
/// All blocks end a GEMM at about the same time, so its sums are not worth a look before that.
class Progress {
 public:
  /// Every thread calls it, before a block barrier.
  __device__ void init() {
    init_barriers<kWarps>(multiplied_, kMaxTasks, [](int) { return 1; });
  }
  /// One thread calls it.
  __device__ void finish(int task) { arrive(shared_address(&multiplied_[task])); }
  __device__ void await(int task) const {
    await_phase<true>(shared_address(&multiplied_[task]), 0);
    sync_warp();
  }

 private:
  u64 multiplied_[kMaxTasks];
};

}  // namespace halfweight::gpu::persistent
