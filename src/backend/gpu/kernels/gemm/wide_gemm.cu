// The wide GEMM: many tokens times a packed matrix, on Hopper. Arithmetic limits it, so it keeps the tensor cores busy
// and moves as little as it can through L2. Weights go through the decoders into registers, as in the flat kernel.
//
// - Blocks. A cluster of two takes one split of `StreamK` for one chunk, and each block half of a band's rows. Each
//   fetches half of every box of x, for both.
// - Warps. Two consumer warpgroups each own a row of tiles. Then come a scanner for each, which only a bitmap needs, a
//   warp that fetches tiles, and one that fetches x and writes out 16-bit results.
// - Shared memory. A ring of boxes of x, the decoders' scratch, and a ring of tiles. A box is free once the consumers
//   of both blocks have released it, and any results that they left in it have been written out.
// - Deadlines. The warp that fetches x waits for the consumers to the end, and so keeps a deadline on all their waits.
// - Dependent launch. Only that warp awaits the previous kernel. Consumers write nothing before x has arrived.
#include "backend/gpu/kernels/gemm/wide_consumer.cuh"

namespace halfweight::gpu {
namespace wide {
namespace {

constexpr int kThreads = (kGroups + 1) * kWarpgroupSize;

template <typename D>
constexpr int kScratchBytes = kConsumerWarps * D::Decoder::kScratchBytes;

template <typename D, int N>
__global__ void __launch_bounds__(kThreads, 1) multiply(const __grid_constant__ Arguments args) {
  extern __shared__ std::uint8_t memory[];
  __shared__ RingBarriers box_barriers;
  __shared__ RingBarriers tile_barriers;
  __shared__ u64 written;
  release_next_kernel();
  if (own_chunk() >= args.schedule.chunks) return;
  const int warp = warp_index();
  // The lanes of one warp would initialize their barriers one after the other.
  static_assert(kMaxStages < kThreads / kWarpSize);
  if (elect_one()) {
    if (warp < args.boxes.count) box_barriers.init(warp, 1, kWideBlocks * kConsumerWarps);
    if (warp < args.tiles.count) tile_barriers.init(warp, kGroups, kConsumerWarps);
    if (kHasScanners<D> && warp < args.tiles.count) init_barrier(shared_address(tile_barriers.landed + warp), kGroups);
    if (warp == kMaxStages) init_barrier(shared_address(&written), kWideBlocks);
  }
  const Items items{args.schedule.first_item(own_split()), args.schedule.first_item(own_split() + 1)};
  const u32 first_box = uniform(round_up<u32>(shared_address(memory), kSwizzleGroupBytes));
  const u32 scratch = first_box + args.boxes.total_bytes();
  const Ring boxes(args.boxes, first_box, uniform(shared_address(&box_barriers)));
  const Ring tiles(args.tiles, scratch + kScratchBytes<D>, uniform(shared_address(&tile_barriers)));
  __syncthreads();
  meet_cluster();

  if (warp < kConsumerWarps) {
    grow_registers<232>();
    const u32 own_scratch = scratch + (warp * D::Decoder::kScratchBytes);
    consume<D, N>(args, {boxes, tiles, warp}, own_scratch, items);
  } else {
    shrink_registers<40>();
    const int role = warp - kConsumerWarps;
    if constexpr (kHasScanners<D>) {
      if (role < kGroups) scan_tiles<D>(tiles, items, role);
    }
    if (role == kGroups) fetch_tiles<D>(args, tiles, items);
    if (role == kGroups + 1) fetch_x(args, boxes, items, shared_address(&written));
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

CUtensorMap describe_results(const PackedMatrix& matrix, const FlatProblem& problem) {
  const StreamK& schedule = problem.schedule;
  if (problem.epilogue.out != nullptr) {
    const int pitch = pitch_of(matrix.rows) / inputs_of(problem.epilogue.activation);
    return map_boxes(problem.epilogue.out, {pitch, problem.tokens}, pitch, schedule.chunk_tokens);
  }
  const auto partials = static_cast<int>(schedule.floats() / schedule.partial_floats());
  return map_boxes(reinterpret_cast<const Half*>(problem.partials), {kBandRows, schedule.chunk_tokens, partials},
                   kBandRows, schedule.chunk_tokens);
}

/// Whether there is a kernel for chunks of up to this many tokens. A bitmap's loop cannot choose its width as it goes,
/// so each has at least a second kernel. Its `wgmma`s may read past a box, for tokens whose sums nobody uses.
constexpr bool has_kernel(format::Codec codec, DType dtype, int width) {
  return has_every_width(codec, dtype) || (is_bitmap(codec) && width == 192);
}

template <typename D, int N = kWideLeastTokens>
auto kernel_for(int chunk_tokens) {
  if constexpr (N == kWideTile.tokens) {
    return launch<multiply<D, N>, Arguments>;
  } else {
    if constexpr (has_kernel(D::kCodec, D::kType, N)) {
      if (chunk_tokens <= N) return launch<multiply<D, N>, Arguments>;
    }
    return kernel_for<D, N + kWideStep>(chunk_tokens);
  }
}

template <typename D>
void launch_as(const PackedMatrix& matrix, const FlatProblem& problem, Stream stream) {
  // This leaves room for the next kernel's blocks to wait beside this one, at 1 KB each.
  constexpr int kSpareBytes = 3 * 1024;
  constexpr int kOtherBytes = kSwizzleGroupBytes + kScratchBytes<D> + format::kTileOverread;
  const StreamK& schedule = problem.schedule;
  Arguments args{flat::work_for(matrix, problem),
                 map_boxes(problem.x, {matrix.columns, problem.tokens}, pitch_of(matrix.columns),
                           schedule.chunk_tokens / kWideBlocks),
                 describe_results(matrix, problem),
                 {.bytes = round_up(schedule.chunk_tokens, kStagedTokens) * kSwizzleBytes},
                 {.bytes = kGroups * (kPivotBytes<D> + round_up(matrix.largest_tile, kLineBytes))}};
  const int bytes = stream.device().shared_bytes - kSpareBytes;
  size_rings(bytes - kOtherBytes, args);
  const int batch = chunks_at_once(stream.device(), schedule);
  kernel_for<D>(schedule.chunk_tokens)(
      {.blocks = dim3(kWideBlocks * batch, schedule.splits, ceil_div(schedule.chunks, batch)),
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
