// Both GEMMs of a mixture for a few tokens, with one block on each SM.
//
// - Work. Every block sorts the step's choices into chunks for itself. Each GEMM's tiles are then cut into equal
//   shares, one for each worker. The worker that starts a row of tiles collects the row's other sums in a fixed order:
//   through shared memory from its own block, and through mailboxes from the next ones.
// - Warps. A worker is four consumer warps, a producer warp and a ring of tiles. The ring runs on from the first GEMM
//   into the second. Consumers multiply with `mma.sync`, whose `ldmatrix` gathers a chunk's rows at no cost.
// - Activations go from block to block through mailboxes, which the routing has emptied. Blocks thus wait for each
//   other in both directions, so the launch is cooperative.
// - Dependent launch. The choices come through the block's inbox, so the first tiles are requested before the routing
//   has ended. Some warps await that end and fetch the tokens, and nothing but the inbox is written before they are
//   there. The next kernel is released only once the inbox is empty, so the next mixture cannot read these choices.
#include "backend/gpu/kernels/experts/fused_consumer.cuh"
#include "backend/gpu/kernels/experts/prefetch_index.cuh"

namespace halfweight::gpu {
namespace fused {
namespace {

/// It leaves room on the SM for a block of the routing, and for one of the next norm.
constexpr int kRegisters = 80;

/// The arrivals that complete a phase of the barrier at this index of `Barriers`.
__device__ int arrivals_at(int index) {
  const u32 at = index * kBarrierBytes;
  if (at >= offsetof(Barriers, empty) && at < offsetof(Barriers, has_input)) return format::kStrips;
  if (at == offsetof(Barriers, has_input)) return kTokenWarps * kWarpSize;
  if (at == offsetof(Barriers, has_input) + kBarrierBytes) return kWorkers;
  return at == offsetof(Barriers, frees_input) ? kConsumerWarps : 1;
}

__device__ void release_when_emptied(const Block& block) {
  await_once(block.barriers.emptied);
  release_next_kernel();
}

/// Requests a GEMM's tiles from `first` up to `last`. The lanes look up 32 of them at a time. `room` is the shared
/// address of the ring's first stage.
__device__ __forceinline__ void request_tiles(const Arguments& args, const Stack& stack, const Block& block, Ring& ring,
                                              u32 room, int first, int last) {
  for (; first < last; first += kWarpSize) {
    const u32 tile = min(first + lane_index(), last - 1);
    const u32 chunk = tile / stack.expert_tiles;
    const u32 within = tile % stack.expert_tiles;
    asm volatile("" ::"r"(chunk), "r"(within));  // This keeps the divisions ahead of the wait.
    await_phase(shared_address(&block.barriers.listed), 0);
    const u32 index = (block.chunks.experts[chunk] * stack.expert_tiles) + within;
    const u32 stride = stack.matrix.stride;
    const u32 start = stride != 0 ? index * stride : __ldg(stack.matrix.starts + index);
    const u32 end = stride != 0 ? start + stride : __ldg(stack.matrix.starts + index + 1);
    // A copy starts with the cache line that the tile starts in.
    const u32 lead = start * format::kTileAlignment % kLineBytes;
    const u32 bytes = lead + ((end - start) * format::kTileAlignment);
#pragma unroll 1
    for (int turn = 0; turn < min(kWarpSize, last - first); ++turn, ring.advance()) {
      const Ring earlier = ring.back(args.layout.in_flight);
      await_phase<true>(earlier.full(), earlier.parity());
      await_phase<true>(ring.empty(), ring.parity() ^ 1U);
      if (lane_index() == turn) {
        const u32 to = room + (ring.stage() * args.layout.stage_bytes);
        ring.tile() = to + lead;
        arrive_expecting(ring.full(), bytes);
        stream_bulk(to, stack.matrix.tile(start) - lead, bytes, ring.full());
      }
      sync_warp();
    }
  }
}

__device__ void produce(const Arguments& args, Block& block, u32 input, int worker) {
  const Layout& layout = args.layout;
  const u32 room = input + layout.input_bytes + (worker * layout.stages * layout.stage_bytes);
  Ring ring(args, block, worker);
  if (worker < kGemms && elect_one()) prefetch_index(args.stacks[worker].matrix, blockIdx.x, gridDim.x);
  const int chunks = count_chunks(args, block);
  // The parts are the first GEMM, as much of the second as the ring holds without its input, and the rest of it.
#pragma unroll 1
  for (int part = 0; part < 3; ++part) {
    const Stack& stack = args.stacks[part == 0 ? kUp : kDown];
    const Share share = share_of(stack, chunks, worker);
    const int middle = min(share.last, share.first + layout.stages);
    request_tiles(args, stack, block, ring, room, part == 2 ? middle : share.first, part == 1 ? middle : share.last);
    if (part != 1) continue;
    release_when_emptied(block);
    fetch_activations(args, block, chunks, input, worker);
  }
  // This keeps a deadline on the consumers' waits until they have released the last tile.
  await_phase<true>(ring.back(1).empty(), ring.back(1).parity());
}

template <typename K>
__device__ __forceinline__ void consume(const Arguments& args, Block& block, u32 input, int warp) {
  if (warp < kTokenWarps) fetch_tokens(args, block, input);
  if (warp == kTokenWarps) list_chunks(args, block), empty_inbox(args, block);
  Consumer<K> consumer(args, block, input, warp);
#pragma unroll 1
  for (int gemm = 0; gemm < kGemms; ++gemm) {
    consumer.multiply(gemm);
    if (gemm == kDown) break;
    arrive_as_warp(block.barriers.frees_input);
    release_when_emptied(block);
  }
}

template <typename K>
__global__ void __maxnreg__(kRegisters) run_experts(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(kLineBytes) std::uint8_t memory[];
  __shared__ Block block;
  __builtin_assume(threadIdx.x < kThreads);
  const u32 input = uniform(shared_address(memory));
  const int warp = warp_index();
  init_barriers<kThreads / kWarpSize>(reinterpret_cast<u64*>(&block.barriers), sizeof(Barriers) / kBarrierBytes,
                                      [](int index) { return arrivals_at(index); });
  prepare_list(args, block.chunks);
  __syncthreads();
  if (warp < kConsumerWarps) return consume<K>(args, block, input, warp);
  produce(args, block, input, warp - kConsumerWarps);
}

Stack stack_of(const PackedMatrix& matrix, const float* bias, int experts, int pitch) {
  const TileView view = matrix.view();
  return {.matrix = view,
          .bias = bias,
          .expert_tile_rows = view.tile_rows / experts,
          .expert_tiles = view.tile_rows / experts * view.tiles_per_row,
          .input_pitch = pitch_of(matrix.columns),
          .pitch = pitch};
}

}  // namespace
}  // namespace fused

template <>
void launch_fused_experts<kKernelSet>(const FusedExperts& problem, Stream stream) {
  const PackedMatrix& up = *problem.up;
  const PackedMatrix& down = *problem.down;
  const fused::Arguments args{problem,
                              {fused::stack_of(up, problem.up_bias, problem.shape.experts, 2 * pitch_of(down.columns)),
                               fused::stack_of(down, problem.down_bias, problem.shape.experts, pitch_of(up.columns))}};
  const Grid grid{.blocks = dim3(problem.handover.blocks),
                  .threads = fused::kThreads,
                  .shared_bytes = problem.layout.bytes(),
                  .cooperative = true,
                  .starts_early = true};
  with_codec(up, [&]<format::Codec C, DType T>() {
    if constexpr (fused::takes(C)) launch<fused::run_experts<Decoding<C.mask, C.values, T>>>(grid, stream, args);
  });
}

}  // namespace halfweight::gpu
