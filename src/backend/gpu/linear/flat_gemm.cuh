// The flat GEMM for Hopper, and the GEMV on the same pipeline: tokens times a packed matrix.
//
// The weights are the tensor core's A operand and go from shared memory through the decoder straight into registers.
// The tokens are its N dimension, so they pad to 8, not 64. Work is divided as `StreamK` describes, one block an SM.
//
// - Warps. Each consumer warpgroup owns one tile of every item. One producer warp follows them.
// - Shared memory. The decoders' scratch, then a ring of stages: for each, the item's columns of x as two swizzled
// boxes, and a slot for each tile.
// - Barriers. A stage's `full` counts a producer lane for each tile, and the bytes; its `empty` counts consumer warps.
// - Dependent launch. Only the producer awaits the previous kernel. Consumers write nothing before x has arrived.
#pragma once

#include "backend/gpu/linear/flat_consumer.cuh"
#include "backend/gpu/linear/flat_producer.cuh"

namespace halfweight::gpu::flat {

template <typename K>
__global__ void __maxnreg__(K::kRegisters) multiply(const __grid_constant__ Arguments args) {
  extern __shared__ std::uint8_t ring_memory[];
  __shared__ u64 barriers[kBarriersBytes / kBarrierBytes];
  release_next_kernel();
  init_ring<K>(args, barriers);
  const int first = args.split.first_item(own_run());
  const int last = args.split.first_item(own_run() + 1);
  const int warp = warp_index();
  const Ring<K> ring(args, uniform(round_up<u32>(shared_address(ring_memory), kSwizzleGroupBytes)),
                     uniform(shared_address(barriers)));
  __syncthreads();
  if (is_paired<K>(args)) meet_cluster();

  if (warp >= K::kConsumerWarps) {
    if constexpr (K::kWide) shrink_registers<32>();
    if (warp == K::kConsumerWarps) produce<K>(args, ring, first, last);
  } else {
    if constexpr (K::kWide) grow_registers<K::kGroups == 4 ? 112 : 232>();
    consume<K>(args, ring, first, last, warp);
  }
  // The other block still signals this one's barriers.
  if (is_paired<K>(args)) __syncwarp(), meet_cluster();
}

}  // namespace halfweight::gpu::flat
