// The wide GEMM: many tokens times a packed matrix, on Hopper. Arithmetic limits it, so it keeps the tensor cores busy
// and moves as little as it can through L2. Weights go through the decoders into registers, as in the flat kernel.
//
// - Blocks. A cluster of two takes one split of `StreamK` for one chunk, and each block half of a band's rows. Each
//   fetches half of every box of x, for both.
// - Warps. Two consumer warpgroups each own a row of tiles. Then come a scanner for each, which only a bitmap needs, a
//   warp that fetches tiles, and one that fetches x.
// - Shared memory. A ring of boxes of x, the epilogue's staging, the decoders' scratch, and a ring of tiles. A box is
//   free once the consumers of both blocks have released it.
// - Deadlines. The warp that fetches x waits for the consumers to the end, and so keeps a deadline on all their waits.
// - Dependent launch. Only that warp awaits the previous kernel. Consumers write nothing before x has arrived.
#include "backend/gpu/kernels/gemm/wide_consumer.cuh"

namespace halfweight::gpu {
namespace wide {
namespace {

constexpr int kThreads = (kGroups + 1) * kWarpgroupSize;

template <typename D>
constexpr int kScratchBytes = kConsumerWarps * D::Decoder::kScratchBytes;

template <typename D>
__global__ void __launch_bounds__(kThreads, 1) multiply(const __grid_constant__ Arguments args) {
  extern __shared__ std::uint8_t memory[];
  __shared__ RingBarriers box_barriers;
  __shared__ RingBarriers tile_barriers;
  release_next_kernel();
  if (own_chunk() >= args.schedule.chunks) return;
  if (const auto stage = static_cast<int>(threadIdx.x); stage < kMaxStages) {
    box_barriers.init(stage, 1, kWideBlocks * kConsumerWarps);
    tile_barriers.init(stage, kGroups, kConsumerWarps);
  }
  const Items items{args.schedule.first_item(own_split()), args.schedule.first_item(own_split() + 1)};
  const int warp = warp_index();
  const u32 first_box = uniform(round_up<u32>(shared_address(memory), kSwizzleGroupBytes));
  const u32 staging = first_box + args.boxes.total_bytes();
  const u32 scratch = staging + kStagingBytes;
  const Ring boxes(args.boxes, first_box, uniform(shared_address(&box_barriers)));
  const Ring tiles(args.tiles, scratch + kScratchBytes<D>, uniform(shared_address(&tile_barriers)));
  __syncthreads();
  meet_cluster();

  if (warp < kConsumerWarps) {
    grow_registers<232>();
    const u32 own_scratch = scratch + (warp * D::Decoder::kScratchBytes);
    consume<D>(args, {args, boxes, tiles, own_scratch, warp, items.count()}, items, warp, staging);
  } else {
    shrink_registers<40>();
    const int role = warp - kConsumerWarps;
    if constexpr (kHasScanners<D>) {
      if (role < kGroups) scan_tiles<D>(tiles, items, role);
    }
    if (role == kGroups) fetch_tiles<D>(args, tiles, items);
    if (role == kGroups + 1) fetch_x(args, boxes, items);
  }
}

/// Shares `bytes` of shared memory between the rings. Tiles come from further away than x, so theirs reach further
/// ahead.
void size_rings(int bytes, Arguments& args) {
  constexpr int kFewestStages = 2;
  constexpr int kEnoughBoxes = 4;
  const auto used = [&] { return args.boxes.total_bytes() + args.tiles.total_bytes(); };
  const auto try_growing = [&](Stages& ring) {
    ++ring.count;
    const bool fits = ring.count <= kMaxStages && used() <= bytes;
    ring.count -= fits ? 0 : 1;
    return fits;
  };
  args.boxes.count = args.tiles.count = kFewestStages;
  if (used() > bytes) throw Error("this GPU has too little shared memory for the matrix's tiles");
  for (bool grew = true; grew;) {
    const bool boxes_first =
        args.boxes.count < kEnoughBoxes || 2 * format::kWords * args.tiles.count > 3 * args.boxes.count;
    grew = (boxes_first && try_growing(args.boxes)) || try_growing(args.tiles) || try_growing(args.boxes);
  }
}

template <typename D>
void launch_as(const PackedMatrix& matrix, const FlatProblem& problem, Stream stream) {
  // This leaves room for the next kernel's blocks to wait beside this one, at 1 KB each.
  constexpr int kSpareBytes = 3 * 1024;
  constexpr int kOtherBytes = kSwizzleGroupBytes + kStagingBytes + kScratchBytes<D> + format::kTileOverread;
  const StreamK& schedule = problem.schedule;
  Arguments args{flat::work_for(matrix, problem),
                 map_boxes(problem.x, {matrix.columns, problem.tokens}, pitch_of(matrix.columns),
                           schedule.chunk_tokens / kWideBlocks),
                 {.bytes = schedule.chunk_tokens * kSwizzleBytes},
                 {.bytes = kGroups * (kPivotBytes<D> + round_up(matrix.largest_tile, kLineBytes))}};
  const int bytes = stream.device().shared_bytes - kSpareBytes;
  size_rings(bytes - kOtherBytes, args);
  const int batch = chunks_at_once(stream.device(), schedule);
  launch<multiply<D>>({.blocks = dim3(kWideBlocks * batch, schedule.splits, ceil_div(schedule.chunks, batch)),
                       .threads = kThreads,
                       .shared_bytes = static_cast<std::size_t>(bytes),
                       .cluster = kWideBlocks},
                      stream, args);
}

}  // namespace
}  // namespace wide

void launch_wide(const PackedMatrix& matrix, const FlatProblem& problem, Stream stream) {
  with_codec(matrix, [&]<format::Codec C, DType T>() {
    wide::launch_as<Decoding<C.mask, C.values, T>>(matrix, problem, stream);
  });
}

}  // namespace halfweight::gpu
