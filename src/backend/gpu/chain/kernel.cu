// The persistent kernel of a step with few tokens. Its ring of tiles runs on from one product into the next, so that a
// product starts with a full ring and its first tile decoded, and no block starts or ends in between. The build
// compiles this once for each type.
//
// - Warps. A block on each SM has a service warpgroup, which runs the norms and attention; the flat kernel's four
//   consumer warpgroups; a warp that fetches tiles, which depend on nothing; and three that take turns to fetch x.
// - Between blocks. There is no barrier and no fence, each of which would cost a trip through a saturated L2: the data
//   is its own flag (ptx/mailbox.cuh). Each link has an x of its own that starts empty, and a product's sums carry a
//   tag. Every output depends on the whole of its x, so a link's readers have finished before the link after the next
//   one writes anything. Each value of the residual stream stays with one thread (ops/norm.cuh).
// - Norms. In bfloat16, an RMSNorm writes x without its scale, and each block scales its sums of the product instead.
// - Attention's mailboxes serve every layer. Their receiver empties them after it has written its output, and each
//   sender waits to see that before it sends again.
// - Deadlines. Every wait has one, but for the consumers' waits for the ring, which the tiles' warp watches.
// - Launch. Blocks wait for each other in both directions, so it is cooperative: all start together, whatever else
//   uses the GPU.
#include "backend/gpu/attention/decode.cuh"
#include "backend/gpu/chain/chain.h"
#include "backend/gpu/chain/norm_sums.cuh"
#include "backend/gpu/clock.cuh"
#include "backend/gpu/linear/flat_consumer.cuh"
#include "backend/gpu/linear/flat_producer.cuh"

namespace halfweight::gpu::chain {
namespace {

template <format::Mask M, format::ValueCode V, DType T>
using Config = flat::Config<Decoding<M, V, T>, kChainTile, true>;
/// For what is the same with every codec.
using Any = Config<format::Mask::kDense, format::ValueCode::kBits16, DType::kBFloat16>;

constexpr int kFirstConsumer = kHeadWarps;
constexpr int kTileWarp = kFirstConsumer + Any::kConsumerWarps;
constexpr int kThreads = (kChainTile.groups + 2) * kWarpgroupSize;
constexpr int kInputWarps = 3;
static_assert(kSliceChannels == 4 * kHeadThreads);

struct Run {
  int first = 0;
  int last = 0;

  __device__ explicit Run(const StreamK& split) {
    if (flat::own_run() < split.runs)
      first = split.first_item(flat::own_run()), last = split.first_item(flat::own_run() + 1);
  }
  __device__ bool empty() const { return first == last; }
};

/// A role's place in the ring.
struct Walker {
  u32 memory;
  u32 control;
  flat::Place place;

  template <typename K>
  __device__ flat::Ring<K> ring(const Link& link) const {
    return {link.product, memory, control, place};
  }
};

/// Waits until the boxes that this block filled for a link's attention are empty.
template <DType T, int D>
__device__ __forceinline__ void await_receipts(const Link& link) {
#pragma unroll 1
  for (auto i = static_cast<int>(blockIdx.y); i < link.across * link.down; i += static_cast<int>(gridDim.y)) {
    const Piece piece{.team = i % link.across, .item = i / link.across, .items = link.down};
    DecodeBlock<T, D, true>(link.attention, piece, link.attention.tables.decode_items[piece.item], 0).await_receipt();
    sync_heads();  // Or the compiler takes all of `serve` for divergent, and spills.
  }
}

template <DType T, int D>
__device__ void serve(const Arguments& args, DecodeMemory<D>& memory, u32 rings, u32 multiplied,
                      DeferredScales& scales) {
#pragma unroll 1
  for (int i = 1; i < args.count; ++i) {
    const Link& link = args.links[i];
    const int pieces = link.across * link.down;
    bool first = true;
    const auto await = [&] {
      if (threadIdx.x == 0) {
        // A block with no part in the product would otherwise begin to poll its sums long before it starts.
        float word = 0;
        for (Deadline deadline; !try_receive(word, args.links[i - 1].x); deadline.check()) __nanosleep(500);
        // All blocks end it at about the same time, so its sums are not worth a look before this one has.
        await_phase<true>(multiplied + ((i - 1) * kBarrierBytes), 0);
        if (blockIdx.y == 0 && first) stamp(link.service_stamp);
      }
      first = false;
      sync_heads();
    };
#pragma unroll 1
    for (auto piece = static_cast<int>(blockIdx.y); piece < pieces; piece += static_cast<int>(gridDim.y)) {
      const int across = piece % link.across;
      const int down = piece / link.across;
      if (link.service == Service::kAttention) {
        attend_item<T, D, true, true>(link.attention, {.team = across, .item = down, .items = link.down}, true, memory,
                                      rings, await);
      } else {
        GridSums sums(link, down, across);
        normalize<true>(link.norm, down, (across * kSliceChannels) + (4 * static_cast<int>(threadIdx.x)), sums, await);
      }
      sync_heads();
    }
    if (T == DType::kBFloat16 && link.defers_scale) {
      await_phase<true>(multiplied + ((i - 1) * kBarrierBytes), 0);
      scales.gather(link, i);
      sync_heads();
    }
    // This warpgroup now idles through the longest product.
    if (args.links[i - 1].service == Service::kAttention) await_receipts<T, D>(args.links[i - 1]);
  }
}

template <DType T>
__device__ void consume(const Arguments& args, Walker walker, int warp, u32 multiplied, const DeferredScales& scales) {
#pragma unroll 1
  for (int i = 0; i < args.count; ++i) {
    const Link& link = args.links[i];
    const Run run(link.product.split);
    const auto scale = [&](float (&values)[4]) {
      if (T == DType::kBFloat16 && link.defers_scale) scales.apply(i, values);
    };
    format::for_each_codec([&]<format::Codec C>() {
      if constexpr (decodes(C) && supports(C, T)) {
        using K = Config<C.mask, C.values, T>;
        constexpr std::size_t kIndex = index_of(C);
        if (link.codec == kIndex && !run.empty())
          walker.place = flat::consume<K>(link.product, walker.ring<K>(link), run.first, run.last, warp, scale);
      }
    });
    if (warp == 0 && lane_index() == 0) arrive(multiplied + (i * kBarrierBytes));
  }
}

__device__ void fetch_tiles(const Arguments& args, Walker walker) {
  flat::Pool<Any> pool;
#pragma unroll 1
  for (int i = 0; i < args.count; ++i) {
    const flat::Work& product = args.links[i].product;
    const Run run(product.split);
    flat::Ring<Any> ring = walker.ring<Any>(args.links[i]);
    const auto request = [&](const flat::Fetch<Any>& fetch, int turn) {
      if (fetch.turn() == turn) flat::request_tile(product, ring, pool, fetch);
    };
    flat::keep_full(product, ring, pool, run.first, run.last, request);
    walker.place = ring.place();
  }
  walker.ring<Any>(args.links[0]).await_drained();
}

/// Waits for an item's columns of x, and puts them in the stage as two swizzled boxes.
template <int Tokens>
__device__ __forceinline__ void fetch_input(const Link& link, const flat::Ring<Any>& ring, int tile_column) {
  using flat::kRowPieces;
  constexpr int kTokensAtOnce = kWarpSize / kRowPieces;
  const int lane = fresh_lane_index();
  const int piece = lane % kRowPieces;
  const int column = (tile_column * format::kTileColumns) + (8 * piece);
  const int tokens = column < link.columns ? link.product.tokens : 0;
  const auto token = [&](int i) { return (i * kTokensAtOnce) + (lane / kRowPieces); };
  const auto look = [&](uint4& to, int i) {
    peek(to, reinterpret_cast<const uint4*>(link.x + (token(i) * link.columns) + column), token(i) < tokens);
  };
  // A stage's tiles are released before its x has been multiplied, but those of the next stage only afterwards.
  flat::Ring<Any> next = ring;
  next.advance();
  await_phase<true>(next.empty(), next.parity() ^ 1U);
  uint4 pieces[Tokens / kTokensAtOnce] = {};
  for (Deadline deadline;; deadline.check()) {
#pragma unroll
    for (int i = 0; i < Tokens / kTokensAtOnce; ++i) look(pieces[i], i);
    if (all_arrived(pieces)) break;
    // Watching the first tokens alone leaves L2 to those who are still at work.
    for (uint4 first[] = {pieces[0]}; Tokens > kTokensAtOnce && !all_arrived(first); deadline.check())
      look(first[0], 0);
  }
#pragma unroll
  for (int i = 0; i < Tokens / kTokensAtOnce; ++i) {
    shared_at<uint4>(ring.x() + flat::piece_of_x<Any>(token(i), piece)) = pieces[i];
  }
  fence_bulk_copies();
  __syncwarp();
  if (lane == 0) arrive(ring.full(1));
}

__device__ void fetch_inputs(const Arguments& args, Walker walker, int turn) {
  walker.place.stage = turn;
#pragma unroll 1
  for (int i = 0; i < args.count; ++i) {
    const Link& link = args.links[i];
    const Run run(link.product.split);
    const int columns = link.product.split.items_per_band;
    flat::Ring<Any> ring = walker.ring<Any>(link);
    int item = run.first + turn;
#pragma unroll 1
    for (int column = item % columns; item < run.last; item += kInputWarps, column += kInputWarps) {
      while (column >= columns) column -= columns;
      if (link.product.tokens <= 2) {
        fetch_input<2>(link, ring, column);
      } else {
        fetch_input<kChainTile.tokens>(link, ring, column);
      }
      if (item == 0 && lane_index() == 0) stamp(link.product_stamp);
      ring.advance(kInputWarps);
    }
    turn = item - run.last;
    walker.place = ring.place();
  }
}

template <int D>
constexpr int kAttentionBytes = kHeadWarps * PageRing<D>::kBytes;

template <DType T, int D>
__global__ void __maxnreg__(80) run_chain(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(kBankBytes) uint4 memory[];
  __shared__ DecodeMemory<D> decode_memory;
  __shared__ flat::RingControl control;
  /// For each link, that this block has done its part of the product.
  __shared__ u64 multiplied[kMaxLinks];
  __shared__ DeferredScales scales;
  scales.init();
  if (threadIdx.x < kMaxLinks) init_barrier(shared_address(&multiplied[threadIdx.x]), 1);
  flat::init_ring<Any>(args.links[0].product, control);
  const u32 rings = shared_address(memory);
  const Walker walker{uniform(round_up<u32>(rings + kAttentionBytes<D>, kSwizzleGroupBytes)),
                      uniform(shared_address(&control))};
  const int warp = warp_index();
  __syncthreads();

  if (warp < kFirstConsumer) {
    grow_registers<152>();
    serve<T, D>(args, decode_memory, rings, shared_address(multiplied), scales);
  } else if (warp < kTileWarp) {
    shrink_registers<72>();
    consume<T>(args, walker, warp - kFirstConsumer, shared_address(multiplied), scales);
  } else {
    shrink_registers<40>();
    if (warp == kTileWarp) return fetch_tiles(args, walker);
    fetch_inputs(args, walker, warp - kTileWarp - 1);
  }
}

/// Beside the ring.
template <int D>
constexpr int kOtherBytes = kAttentionBytes<D> + kSwizzleGroupBytes + format::kTileOverread;

template <int D>
int ring_bytes() {
  constexpr int kStaticBytes = kBankBytes + sizeof(DecodeMemory<D>) + sizeof(flat::RingControl) +
                               (kMaxLinks * kBarrierBytes) + sizeof(DeferredScales);
  return device_info().shared_bytes - kStaticBytes - kOtherBytes<D>;
}

}  // namespace

template <DType T, int D>
bool Kernel<T, D>::takes(const PackedMatrix& matrix) {
  if (!decodes(matrix.codec) || matrix.columns % kPitchMultiple != 0) return false;
  const int tiles = flat::fewest_tiles(kChainTile.groups, 1, flat::looks_ahead(matrix.codec, kChainTile, true));
  return tiles * flat::most_room(matrix.largest_tile) <= ring_bytes<D>() - (flat::kMaxStages * Any::kXBytes);
}

template <DType T, int D>
void Kernel<T, D>::launch(Arguments& args, int mean_tile, cudaStream_t stream) {
  // With more warps for x than stages, one could be two laps ahead, which a barrier's parity does not tell.
  const int stages = std::clamp(ceil_div(ring_bytes<D>(), Any::kXBytes + (kChainTile.groups * mean_tile)), kInputWarps,
                                flat::kMaxStages);
  for (Link& link : args.links)
    link.product.stages = stages, link.product.pool_bytes = ring_bytes<D>() - (stages * Any::kXBytes);
  gpu::launch<run_chain<T, D>>({.blocks = dim3(1, device_info().multiprocessors),
                                .threads = kThreads,
                                .shared_bytes = static_cast<std::size_t>(kOtherBytes<D> + ring_bytes<D>()),
                                .cooperative = true},
                               stream, args);
}

template struct Kernel<DType::HALFWEIGHT_DTYPE, 64>;
template struct Kernel<DType::HALFWEIGHT_DTYPE, 128>;

}  // namespace halfweight::gpu::chain
