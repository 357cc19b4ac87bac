// The threads that take one sample: a cluster of blocks, with reductions and a histogram through each other's shared
// memory.
//
// Every thread of the cluster makes the same calls in the same order, and each call ends with the same result in all of
// them. A call holds one cluster barrier. Calls of a kind alternate between two buffers, so a buffer is written again
// only after a later barrier, which no thread reaches before it has finished reading.
//
// `reduce` writes to other blocks before its barrier and reads only its own block's memory after it, so a block may
// exit after a `reduce`. `select` reads other blocks after its barrier, so a `reduce` must follow it.
#pragma once

#ifndef HALFWEIGHT_PORTABLE
#include <cooperative_groups.h>
#endif

#include <cstdint>

#include "backend/gpu/kernels/common/lanes.cuh"
#include "sampling/rules.h"

namespace halfweight::gpu {

#ifdef HALFWEIGHT_PORTABLE
/// Without clusters, a single block stands in for one.
struct Cluster {
  static __device__ void sync() { __syncthreads(); }
  static __device__ unsigned block_rank() { return 0; }
  template <typename T>
  static __device__ T* map_shared_rank(T* own, int /*block*/) {
    return own;
  }
};
#else
using Cluster = cooperative_groups::cluster_group;
#endif

class SampleThreads {
 public:
  /// The largest cluster that every Hopper GPU can run.
  static constexpr int kBlocks = kKernelSet == KernelSet::kHopper ? 8 : 1;
  /// On Hopper a block takes half of an SM's registers at most, so that it can start while the head's kernel runs.
  static constexpr int kBlocksPerSm = kKernelSet == KernelSet::kHopper ? 2 : 1;
  static constexpr int kBlockThreads = 1024 / kBlocksPerSm;
  static constexpr int kThreads = kBlocks * kBlockThreads;
  static constexpr int kBlockWarps = kBlockThreads / kWarpSize;
  static constexpr int kWarps = kBlocks * kBlockWarps;
  static_assert(sampling::kDigitValues == kWarpSize * kWarpSize, "a warp searches the groups, then one group's bins");

  /// A digit, and what is left of the quota once the counts of all lower digits are taken from it.
  struct Selection {
    int digit;
    u32 quota;
  };

  struct Shared {
    struct Histogram {
      u32 bins[sampling::kDigitValues];
      u32 groups[kWarpSize];
    };
    std::uint64_t mailboxes[2][kWarps];
    Histogram histograms[2];
    Selection selection;
  };

  /// Waits until every block runs, since only then does its shared memory exist.
  __device__ explicit SampleThreads(Shared& shared) : shared_(shared) { Cluster::sync(); }

  /// This thread's index among the `kThreads`.
  [[nodiscard]] __device__ static int thread() {
    return static_cast<int>((Cluster::block_rank() * kBlockThreads) + threadIdx.x);
  }

  /// Combines a value of every thread, in a fixed order. `combine` is commutative.
  template <typename Combine>
  __device__ std::uint64_t reduce(std::uint64_t value, Combine combine) {
    std::uint64_t* mailbox = shared_.mailboxes[reductions_++ % 2];
    value = combine_lanes<1, kWarpSize>(value, combine);
    if (lane_index() < kBlocks) *Cluster::map_shared_rank(&mailbox[thread() / kWarpSize], lane_index()) = value;
    Cluster::sync();
    value = mailbox[lane_index()];
#pragma unroll
    for (int i = kWarpSize; i < kWarps; i += kWarpSize) value = combine(value, mailbox[i + lane_index()]);
    return combine_lanes<1, kWarpSize>(value, combine);
  }

  /// Finds the least digit at which the counts reach a quota. `fill(add)` calls `add(digit)` any number of
  /// times; `quota_of(total)` lies in [1, total].
  template <typename Fill, typename QuotaOf>
  __device__ Selection select(Fill fill, QuotaOf quota_of) {
    Shared::Histogram& histogram = shared_.histograms[selections_++ % 2];
    for (int bin = threadIdx.x; bin < sampling::kDigitValues; bin += kBlockThreads) histogram.bins[bin] = {};
    __syncthreads();
    fill([&](int digit) { atomicAdd(&histogram.bins[digit], 1U); });
    __syncthreads();
    for (int bin = threadIdx.x; bin < sampling::kDigitValues; bin += kBlockThreads) {
      const u32 sum = warp_total(histogram.bins[bin]);
      if (lane_index() == 0) histogram.groups[bin / kWarpSize] = sum;
    }
    Cluster::sync();

    if (threadIdx.x < kWarpSize) {
      const Selection group = search(sum_over_blocks(&histogram.groups[lane_index()]), quota_of);
      const int first_bin = group.digit * kWarpSize;
      const Selection bin =
          search(sum_over_blocks(&histogram.bins[first_bin + lane_index()]), [&](u32) { return group.quota; });
      if (lane_index() == 0) shared_.selection = {.digit = first_bin + bin.digit, .quota = bin.quota};
    }
    __syncthreads();
    return shared_.selection;
  }

 private:
  __device__ static u32 sum_over_blocks(u32* own) {
    u32 sum = 0;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) sum += *Cluster::map_shared_rank(own, block);
    return sum;
  }

  /// The first lane at which the lanes' counts reach the quota.
  template <typename QuotaOf>
  __device__ static Selection search(u32 count, QuotaOf quota_of) {
    const u32 running = running_total(count);
    const u32 quota = quota_of(from_lane(running, kWarpSize - 1));
    const int found = warp_total(running < quota ? 1 : 0);
    return {.digit = found, .quota = quota - from_lane(running - count, found)};
  }

  Shared& shared_;
  unsigned reductions_ = 0;
  unsigned selections_ = 0;
};

}  // namespace halfweight::gpu
