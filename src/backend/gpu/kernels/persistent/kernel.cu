// The persistent kernel, which the build compiles once for each 16-bit type. Its ring of tiles runs on from one task
// into the next, so that a GEMM starts with a full ring and its first tile decoded, and no block starts in between.
//
// - Warps. A block on each SM has a warpgroup for the prologues; the flat kernel's four consumer warpgroups; a warp
//   that fetches tiles, which depend on nothing; and three warps that take turns to fetch x.
// - Between blocks. There is no barrier and no fence, each of which would cost a trip through a saturated L2: the data
//   is its own flag (sync/mailbox.cuh). Each task has an x of its own that starts empty, and partial sums carry a tag.
//   Every output depends on the whole of its x, so a task's readers are done before the task after the next one writes
//   anything. Each value of the residual stays with one thread (norm/normalize.cuh).
// - Norms. In bfloat16, an RMSNorm writes x without its scale, and each block scales its sums of the GEMM instead.
// - Attention's mailboxes serve every layer. Their receiver empties them after it has written its output, and each
//   sender waits to see that before it sends again.
// - Deadlines. Every wait has one, except the consumers' waits for the ring, which the warp that fetches tiles watches.
// - Launch. Blocks wait for each other in both directions, so the launch is cooperative: all start together.
#include "backend/gpu/kernels/attention/decode.cuh"
#include "backend/gpu/kernels/common/clock.cuh"
#include "backend/gpu/kernels/gemm/flat_consumer.cuh"
#include "backend/gpu/kernels/gemm/flat_producer_hopper.cuh"
#include "backend/gpu/kernels/persistent/norm_sums.cuh"
#include "backend/gpu/kernels/persistent/persistent.h"

namespace halfweight::gpu::persistent {
namespace {

template <format::Mask M, format::ValueCode V, DType T>
using Config = flat::Config<Decoding<M, V, T>, kPersistentTile, true>;
/// Stands for any configuration, where the codec makes no difference.
using Any = Config<format::Mask::kDense, format::ValueCode::kBits16, DType::kBFloat16>;

constexpr int kFirstConsumer = kHeadWarps;
constexpr int kTileWarp = kFirstConsumer + Any::kConsumerWarps;
constexpr int kThreads = (kPersistentTile.groups + 2) * kWarpgroupSize;
constexpr int kInputWarps = 3;
static_assert(kSliceChannels == 4 * kHeadThreads);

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

/// Waits until the boxes that this block filled for a task's attention are empty.
template <DType T, int D>
__device__ __forceinline__ void await_receipts(const Task& task) {
#pragma unroll 1
  for (auto i = static_cast<int>(blockIdx.y); i < task.across * task.down; i += static_cast<int>(gridDim.y)) {
    const DecodeWork work{.team = i % task.across, .item = i / task.across, .items = task.down};
    DecodeBlock<T, D, true>(task.attention, work, task.attention.tables.decode_items[work.item], 0).await_receipt();
    sync_heads();  // Without it the compiler treats all of `run_prologues` as divergent, and spills.
  }
}

template <DType T, int D>
__device__ void run_prologues(const Arguments& args, DecodeMemory<D>& memory, u32 rings, u32 multiplied,
                              DeferredScales& scales) {
#pragma unroll 1
  for (int i = 1; i < args.count; ++i) {
    const Task& task = args.tasks[i];
    const int pieces = task.across * task.down;
    bool first = true;
    const auto await = [&] {
      if (threadIdx.x == 0) {
        // Wait for the last GEMM's input, or a block with no part in it would poll its sums long before it starts.
        float word = 0;
        for (Deadline deadline; !try_receive(word, args.tasks[i - 1].x); deadline.check()) __nanosleep(500);
        // All blocks end that GEMM at about the same time, so its sums are not worth a look before this one has.
        await_phase<true>(multiplied + ((i - 1) * kBarrierBytes), 0);
        if (blockIdx.y == 0 && first) stamp(task.prologue_stamp);
      }
      first = false;
      sync_heads();
    };
#pragma unroll 1
    for (auto piece = static_cast<int>(blockIdx.y); piece < pieces; piece += static_cast<int>(gridDim.y)) {
      const int across = piece % task.across;
      const int down = piece / task.across;
      if (task.prologue == Prologue::kAttention) {
        attend_item<T, D, true, true>(task.attention, {.team = across, .item = down, .items = task.down}, true, memory,
                                      rings, await);
      } else {
        GridSums sums(task, down, across);
        normalize<true>(task.norm, down, (across * kSliceChannels) + (4 * static_cast<int>(threadIdx.x)), sums, await);
      }
      sync_heads();
    }
    if (T == DType::kBFloat16 && task.defers_scale) {
      await_phase<true>(multiplied + ((i - 1) * kBarrierBytes), 0);
      scales.gather(task, i);
      sync_heads();
    }
    // This warpgroup now idles through the longest GEMM.
    if (args.tasks[i - 1].prologue == Prologue::kAttention) await_receipts<T, D>(args.tasks[i - 1]);
  }
}

template <DType T>
__device__ void consume(const Arguments& args, Walker walker, int warp, u32 multiplied, const DeferredScales& scales) {
#pragma unroll 1
  for (int i = 0; i < args.count; ++i) {
    const Task& task = args.tasks[i];
    const Split split(task.gemm.schedule);
    const auto scale = [&](float (&values)[4]) {
      if (T == DType::kBFloat16 && task.defers_scale) scales.apply(i, values);
    };
    format::for_each_codec([&]<format::Codec C>() {
      if constexpr (decodes(C) && supports(C, T)) {
        using K = Config<C.mask, C.values, T>;
        constexpr std::size_t kIndex = index_of(C);
        if (task.codec == kIndex && !split.empty())
          walker.place = flat::consume<K>(task.gemm, walker.ring<K>(task), split.first, split.last, warp, scale);
      }
    });
    if (warp == 0 && lane_index() == 0) arrive(multiplied + (i * kBarrierBytes));
  }
}

__device__ void fetch_tiles(const Arguments& args, Walker walker) {
  flat::Pool<Any> pool;
#pragma unroll 1
  for (int i = 0; i < args.count; ++i) {
    const flat::Work& gemm = args.tasks[i].gemm;
    const Split split(gemm.schedule);
    flat::Ring<Any> ring = walker.ring<Any>(args.tasks[i]);
    const auto request = [&](const flat::Fetch<Any>& fetch, int turn) {
      if (fetch.turn() == turn) flat::request_tile(gemm, ring, pool, fetch);
    };
    flat::keep_full(gemm, ring, pool, split.first, split.last, request);
    walker.place = ring.place();
  }
  walker.ring<Any>(args.tasks[0]).await_drained();
}

/// Waits until the stage's x may be overwritten. A stage's tiles are released before its x has been multiplied, but
/// those of the next stage only afterwards.
__device__ __forceinline__ void await_free_input(flat::Ring<Any> ring) {
  ring.advance();
  await_phase<true>(ring.empty(), ring.parity() ^ 1U);
}

/// Hands the stage's x, which this warp has written, to the consumers.
__device__ __forceinline__ void publish_input(const flat::Ring<Any>& ring, int lane) {
  fence_bulk_copies();
  __syncwarp();
  if (lane == 0) arrive(ring.full(1));
}

/// Waits for an item's columns of x, and puts them in the stage as two swizzled boxes.
template <int Tokens>
__device__ __forceinline__ void fetch_input(const Task& task, const flat::Ring<Any>& ring, int tile_column) {
  using flat::kRowPieces;
  constexpr int kTokensAtOnce = kWarpSize / kRowPieces;
  const int lane = fresh_lane_index();
  const int piece = lane % kRowPieces;
  const int column = (tile_column * format::kTileColumns) + (8 * piece);
  const int tokens = column < task.columns ? task.gemm.tokens : 0;
  const auto token = [&](int i) { return (i * kTokensAtOnce) + (lane / kRowPieces); };
  const auto look = [&](uint4& to, int i) {
    peek(to, reinterpret_cast<const uint4*>(task.x + (token(i) * task.columns) + column), token(i) < tokens);
  };
  await_free_input(ring);
  uint4 pieces[Tokens / kTokensAtOnce] = {};
  for (Deadline deadline;; deadline.check()) {
#pragma unroll
    for (int i = 0; i < Tokens / kTokensAtOnce; ++i) look(pieces[i], i);
    if (all_arrived(pieces)) break;
    // Polling only the first tokens leaves L2's bandwidth to the blocks that are still at work.
    for (uint4 first[] = {pieces[0]}; Tokens > kTokensAtOnce && !all_arrived(first); deadline.check())
      look(first[0], 0);
  }
#pragma unroll
  for (int i = 0; i < Tokens / kTokensAtOnce; ++i) {
    shared_at<uint4>(ring.x() + flat::piece_of_x<Any>(token(i), piece)) = pieces[i];
  }
  publish_input(ring, lane);
}

/// The same for a matrix with a column order. A lane gathers four columns of each token, from the words that hold them.
__device__ __forceinline__ void fetch_reordered_input(const Task& task, const flat::Ring<Any>& ring, int tile_column) {
  const int lane = fresh_lane_index();
  const int column = (tile_column * format::kTileColumns) + (4 * lane);
  const int tokens = column < task.columns ? task.gemm.tokens : 0;
  const uint4 sources = tokens > 0 ? __ldg(reinterpret_cast<const uint4*>(task.column_order + column)) : uint4{};
  await_free_input(ring);
  const auto* const x = reinterpret_cast<const u32*>(task.x);
  uint4 words[kMaxReorderedTokens] = {};
  for (Deadline deadline;; deadline.check()) {
#pragma unroll
    for (int token = 0; token < kMaxReorderedTokens; ++token) {
      const auto look = [&](u32& to, u32 source) {
        peek(to, x + (((token * task.columns) + source) / 2), token < tokens);
      };
      look(words[token].x, sources.x), look(words[token].y, sources.y);
      look(words[token].z, sources.z), look(words[token].w, sources.w);
    }
    if (all_arrived(words)) break;
    // Until x begins to arrive, watching one word leaves L2 to those who are still at work.
    for (float word = 0; !try_receive(word, x);) deadline.check();
  }
  // Joins the halves of two words that hold the given columns.
  const auto pair = [](u32 first, u32 second, u32 first_source, u32 second_source) {
    return permute(first, second, 0x5410 + (first_source % 2 * 0x0022) + (second_source % 2 * 0x2200));
  };
#pragma unroll
  for (int token = 0; token < kMaxReorderedTokens; ++token) {
    const uint4 found = words[token];
    shared_at<uint2>(ring.x() + flat::piece_of_x<Any>(token, lane / 2) + (lane % 2 * sizeof(uint2))) = {
        pair(found.x, found.y, sources.x, sources.y), pair(found.z, found.w, sources.z, sources.w)};
  }
  publish_input(ring, lane);
}

__device__ void fetch_inputs(const Arguments& args, Walker walker, int turn) {
  walker.place.stage = turn;
#pragma unroll 1
  for (int i = 0; i < args.count; ++i) {
    const Task& task = args.tasks[i];
    const Split split(task.gemm.schedule);
    const int columns = task.gemm.schedule.items_per_band;
    flat::Ring<Any> ring = walker.ring<Any>(task);
    int item = split.first + turn;
#pragma unroll 1
    for (int column = item % columns; item < split.last; item += kInputWarps, column += kInputWarps) {
      while (column >= columns) column -= columns;
      if (task.column_order != nullptr) {
        fetch_reordered_input(task, ring, column);
      } else if (task.gemm.tokens <= 2) {
        fetch_input<2>(task, ring, column);
      } else {
        fetch_input<kPersistentTile.tokens>(task, ring, column);
      }
      if (item == 0 && lane_index() == 0) stamp(task.gemm_stamp);
      ring.advance(kInputWarps);
    }
    turn = item - split.last;
    walker.place = ring.place();
  }
}

template <int D>
constexpr int kAttentionBytes = kHeadWarps * PageRing<D>::kBytes;

template <DType T, int D>
__global__ void __maxnreg__(80) run_tasks(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(kBankBytes) uint4 memory[];
  __shared__ DecodeMemory<D> decode_memory;
  __shared__ flat::RingControl control;
  /// For each task, a barrier that tells when this block has done its part of the GEMM.
  __shared__ u64 multiplied[kMaxTasks];
  __shared__ DeferredScales scales;
  scales.init();
  if (threadIdx.x < kMaxTasks) init_barrier(shared_address(&multiplied[threadIdx.x]), 1);
  flat::init_ring<Any>(args.tasks[0].gemm, control);
  const u32 rings = shared_address(memory);
  const Walker walker{uniform(round_up<u32>(rings + kAttentionBytes<D>, kSwizzleGroupBytes)),
                      uniform(shared_address(&control))};
  const int warp = warp_index();
  __syncthreads();

  if (warp < kFirstConsumer) {
    grow_registers<152>();
    run_prologues<T, D>(args, decode_memory, rings, shared_address(multiplied), scales);
  } else if (warp < kTileWarp) {
    shrink_registers<72>();
    consume<T>(args, walker, warp - kFirstConsumer, shared_address(multiplied), scales);
  } else {
    shrink_registers<40>();
    if (warp == kTileWarp) return fetch_tiles(args, walker);
    fetch_inputs(args, walker, warp - kTileWarp - 1);
  }
}

/// The dynamic shared memory that is not the ring's.
template <int D>
constexpr int kOtherBytes = kAttentionBytes<D> + kSwizzleGroupBytes + format::kTileOverread;

template <int D>
int ring_bytes(const DeviceInfo& device) {
  constexpr int kStaticBytes = kBankBytes + sizeof(DecodeMemory<D>) + sizeof(flat::RingControl) +
                               (kMaxTasks * kBarrierBytes) + sizeof(DeferredScales);
  return device.shared_bytes - kStaticBytes - kOtherBytes<D>;
}

}  // namespace

template <DType T, int D>
bool Kernel<T, D>::takes(const DeviceInfo& device, const PackedMatrix& matrix) {
  if (!decodes(matrix.codec) || matrix.columns % kPitchMultiple != 0) return false;
  const int tiles =
      flat::fewest_tiles(kPersistentTile.groups, 1, flat::looks_ahead(matrix.codec, kPersistentTile, true));
  return tiles * flat::most_room(matrix.largest_tile) <= ring_bytes<D>(device) - (flat::kMaxStages * Any::kXBytes);
}

template <DType T, int D>
void Kernel<T, D>::launch(Arguments& args, int mean_tile, Stream stream) {
  const int ring = ring_bytes<D>(stream.device());
  // With fewer stages than warps for x, a warp could get two laps ahead, which a barrier's parity cannot show.
  const int stages =
      std::clamp(ceil_div(ring, Any::kXBytes + (kPersistentTile.groups * mean_tile)), kInputWarps, flat::kMaxStages);
  for (Task& task : args.tasks) task.gemm.stages = stages, task.gemm.pool_bytes = ring - (stages * Any::kXBytes);
  gpu::launch<run_tasks<T, D>>({.blocks = dim3(1, stream.device().multiprocessors),
                                .threads = kThreads,
                                .shared_bytes = static_cast<std::size_t>(kOtherBytes<D> + ring),
                                .cooperative = true},
                               stream, args);
}

template struct Kernel<DType::HALFWEIGHT_DTYPE, 64>;
template struct Kernel<DType::HALFWEIGHT_DTYPE, 128>;

}  // namespace halfweight::gpu::persistent
