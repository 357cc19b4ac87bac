// The wide GEMM: many tokens times a packed matrix, on Hopper. Arithmetic limits it, so it keeps the tensor cores busy
// and moves as little as it can through L2. Weights go through the decoders into registers, as in the flat kernel.
//
// - Blocks. A cluster of two takes one split of `StreamK` for one chunk, and each block half of a band's rows. Each
//   fetches half of every box of x, for both.
// - Warps. Two consumer warpgroups each own a row of tiles, and decode a word while the tensor cores multiply the one
//   before. Then come a warp that fetches x, and a warp for each warpgroup's tiles.
// - Shared memory. A ring of boxes of x, the epilogue's staging, the decoders' scratch, and a ring of tiles for each
//   warpgroup. A box is free once the consumers of both blocks have released it.
// - Deadlines. The warp that fetches x waits for the consumers to the end, and so keeps a deadline on their waits.
// - Dependent launch. Only that warp awaits the previous kernel. Consumers write nothing before x has arrived.
#include <cstdlib>

#include "backend/gpu/kernels/gemm/accumulators.cuh"
#include "backend/gpu/kernels/gemm/wide_epilogue.cuh"
#include "backend/gpu/runtime/tensor_map.h"

namespace halfweight::gpu {
long long* wide_cycles = nullptr;
namespace wide {
namespace {

constexpr int kThreads = (kGroups + 1) * kWarpgroupSize;

struct Items {
  int first;
  int last;
};

__device__ void fetch_x(const Arguments& args, Ring boxes, Items items) {
  if (lane_index() > 0) return;
  prefetch_map(args.x);
  const int token = first_token(args) + (own_rank() * args.schedule.chunk_tokens / kWideBlocks);
  const int band_words = format::kWords * args.schedule.items_per_band;
  int word = format::kWords * items.first % band_words;
  await_inputs();
#pragma unroll 1
  for (int left = format::kWords * (items.last - items.first); left > 0; --left) {
    boxes.await_empty();
    arrive_expecting(boxes.full(), args.boxes.bytes);
    copy_box_to_pair(boxes.data() + (own_rank() * args.boxes.bytes / kWideBlocks), args.x,
                     {word * kBoxColumns, token, 0}, boxes.full());
    if (++word == band_words) word = 0;
    boxes.advance();
  }
#pragma unroll 1
  for (int i = 0; i < args.boxes.count; ++i) boxes.await_empty(), boxes.advance();
}

/// The lanes look up 32 tiles at once, and then take turns to request them.
__device__ void fetch_tiles(const Arguments& args, Ring tiles, Items items, int group) {
  const int columns = args.schedule.items_per_band;
#pragma unroll 1
  for (int first = items.first; first < items.last; first += kWarpSize) {
    const int item = min(first + lane_index(), items.last - 1);
    const u32* const starts =
        args.matrix.starts + (own_tile_row(args, item / columns, group) * columns) + (item % columns);
    const u32 start = starts[0];
    const u32 bytes = (starts[1] - start) * format::kTileAlignment;
#pragma unroll 1
    for (int turn = 0; turn < min(kWarpSize, items.last - first); ++turn) {
      tiles.await_empty();
      if (lane_index() == turn) {
        arrive_expecting(tiles.full(), bytes);
        if (args.variant & 2)
          fetch_bulk(tiles.data(), args.matrix.tile(start), bytes, tiles.full());
        else
          stream_bulk(tiles.data(), args.matrix.tile(start), bytes, tiles.full());
      }
      sync_warp();
      tiles.advance();
    }
  }
}

/// Takes one consumer warp through its block's items.
template <typename D>
class Consumer {
 public:
  __device__ Consumer(const Arguments& args, Ring boxes, Ring tiles, u32 scratch, int warp, int items)
      : args_(args),
        boxes_(boxes),
        tiles_(tiles),
        scratch_(Decoder::prepare(scratch)),
        warp_(warp),
        left_(items),
        decoder_(await_tile()) {}

  __device__ __forceinline__ void accumulate(int items, Values& values) {
    u32 held = 0;
#pragma unroll 1
    for (const int stop = static_cast<int>(opaque(left_ - items)); left_ > stop;) {
      const Decoder current = decoder_;
      const u32 tile_released = tiles_.empty();
      // After the last item, the next decoder is one more for the same tile, and is never used.
      if (--left_ > 0) tiles_.advance();
      typename Decoder::Word first;
      typename Decoder::Word second;
      current.decode(0, first);
      multiply(first, values);
      pass_box(held);
      if constexpr (kLooksAhead) decoder_ = await_tile();
      current.decode(1, second);
      multiply(second, values);
      // Only now have the loads from the tile surely ended: they can wait long behind the tensor cores' own.
      if (lane_index() == 0) arrive(tile_released);
      pass_box(held);
      if constexpr (!kLooksAhead) decoder_ = await_tile();
    }
    await_wgmmas<0>();
    release(held);
    pin(values);
  }

 private:
  using Decoder = typename D::Decoder;
  /// A bitmap's decoder takes long to set up, so a warp does that beside its work on the tile before.
  static constexpr bool kLooksAhead = is_bitmap(D::kCodec);

  __device__ __forceinline__ Decoder await_tile() const {
    tiles_.await_full();
    return {tiles_.data(), warp_ % format::kStrips, scratch_, args_.matrix.group_layout};
  }

  __device__ __forceinline__ void multiply(const typename Decoder::Word& word, Values& values) const {
    boxes_.await_full();
    if (args_.variant & 1) sync_named(3 + (warp_ / 4), 256);
    multiply_fitted(word, values);
    if (args_.variant & 1) asm volatile("bar.arrive %0,256;" ::"r"(4 - (warp_ / 4)) : "memory");
  }

  /// Takes the narrowest tensor-core instruction that holds the chunk's tokens. With a whole loop for each width, ptxas
  /// would run out of registers for the words in flight.
  template <int Width = kWideTile.tokens>
  __device__ __forceinline__ void multiply_fitted(const typename Decoder::Word& word, Values& values) const {
    if constexpr (Width > kWideLeastTokens) {
      if (tokens_ <= Width - kWideStep) return multiply_fitted<Width - kWideStep>(word, values);
    }
    multiply_word<D::kType, Width>(values, word, boxes_.data());
  }

  /// Waits until the word before the last has been multiplied, which frees its registers and its box. `held` is that
  /// box's barrier, or 0, and becomes the last word's.
  __device__ __forceinline__ void pass_box(u32& held) {
    await_wgmmas<1>();
    release(held);
    held = boxes_.empty();
    boxes_.advance();
  }

  static __device__ void release(u32 barrier) {
    if (barrier != 0 && lane_index() < kWideBlocks) arrive_in(lane_index(), barrier);
  }

  const Arguments& args_;
  Ring boxes_;
  Ring tiles_;
  u32 scratch_;
  int warp_;
  int left_;
  int tokens_ = own_tokens(args_);
  Decoder decoder_;
};

template <typename D>
__device__ __forceinline__ void consume(const Arguments& args, Consumer<D> consumer, Items items, int warp,
                                        u32 staging) {
  const StreamK& schedule = args.schedule;
  if ((args.variant & 1) && warp >= 4) asm volatile("bar.arrive 3,256;" ::: "memory");
  const bool notes =
      args.cycles != nullptr && threadIdx.x == 0 && blockIdx.x == 0 && blockIdx.y == gridDim.y / 2 && blockIdx.z == 0;
  int noted = 0;
#pragma unroll 1
  for (int item = items.first, band = item / schedule.items_per_band; item < items.last; ++band) {
    BandEpilogue<D> epilogue(args, band, warp, staging);
    const int band_start = band * schedule.items_per_band;
    const int end = min(items.last, band_start + schedule.items_per_band);
    Values values = {};
    const u32 t0 = sm_clock();
    consumer.accumulate(end - item, values);
    const u32 t1 = sm_clock();
    epilogue.deliver(values, item == band_start);
    if (notes && noted < 60)
      args.cycles[noted] = end - item, args.cycles[noted + 1] = t1 - t0, args.cycles[noted + 2] = sm_clock() - t1,
      noted += 3;
    item = end;
  }
}

template <typename D>
constexpr int kScratchBytes = kConsumerWarps * D::Decoder::kScratchBytes;

template <typename D>
__global__ void __launch_bounds__(kThreads, 1) multiply(const __grid_constant__ Arguments args) {
  extern __shared__ std::uint8_t memory[];
  // The boxes' barriers, and then those of each warpgroup's tiles.
  __shared__ RingBarriers barriers[1 + kGroups];
  release_next_kernel();
  if (own_chunk() >= args.schedule.chunks) return;
  if (const unsigned ring = threadIdx.x / kMaxStages; ring <= kGroups) {
    barriers[ring].init(static_cast<int>(threadIdx.x % kMaxStages),
                        ring == 0 ? kWideBlocks * kConsumerWarps : format::kStrips);
  }
  const Items items{args.schedule.first_item(own_split()), args.schedule.first_item(own_split() + 1)};
  const int warp = warp_index();
  const u32 first_box = uniform(round_up<u32>(shared_address(memory), kSwizzleGroupBytes));
  const u32 first_barrier = uniform(shared_address(barriers));
  const u32 staging = first_box + (args.boxes.count * args.boxes.bytes);
  const u32 scratch = staging + kStagingBytes;
  const Ring boxes(args.boxes, first_box, first_barrier);
  const auto tiles = [&](int group) {
    return Ring(args.tiles, scratch + kScratchBytes<D> + (group * args.tiles.count * args.tiles.bytes),
                first_barrier + ((1 + group) * sizeof(RingBarriers)));
  };
  __syncthreads();
  meet_cluster();

  if (warp < kConsumerWarps) {
    grow_registers<232>();
    const u32 own_scratch = scratch + (warp * D::Decoder::kScratchBytes);
    consume<D>(args, {args, boxes, tiles(warp / format::kStrips), own_scratch, warp, items.last - items.first}, items,
               warp, staging);
  } else {
    shrink_registers<40>();
    const int group = warp - kConsumerWarps;
    if (group < kGroups) fetch_tiles(args, tiles(group), items, group);
    // It returns once the other block has released the last box, after which that block leaves this one alone.
    if (group == kGroups) fetch_x(args, boxes, items);
  }
}

/// Shares `bytes` of shared memory between the rings. Tiles come from further away than x, so theirs reach further
/// ahead.
void size_rings(int bytes, Arguments& args) {
  constexpr int kFewestStages = 2;
  constexpr int kEnoughBoxes = 4;
  const auto used = [&] {
    return (args.boxes.count * args.boxes.bytes) + (kGroups * args.tiles.count * args.tiles.bytes);
  };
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
                 {.bytes = round_up(matrix.largest_tile, kLineBytes)}};
  const int bytes = stream.device().shared_bytes - kSpareBytes;
  size_rings(bytes - kOtherBytes, args);
  if (const char* variant = std::getenv("HW_TRY_WIDE")) args.variant = std::atoi(variant);
  args.cycles = wide_cycles;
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
#ifdef HW_ONLY
    if constexpr (T == DType::kBFloat16 && (HW_ONLY >> index_of(C) & 1))
#endif
      wide::launch_as<Decoding<C.mask, C.values, T>>(matrix, problem, stream);
  });
}

}  // namespace halfweight::gpu
