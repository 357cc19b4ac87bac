// The persistent kernel, which the build compiles once for each 16-bit type. Its ring of tiles runs on from one task
// into the next, so that a GEMM starts with a full ring and its first tile decoded, and no block starts in between.
//
// - Warps. A block on each SM has a warpgroup for the prologues (prologues.cuh), and four that decode and multiply
//   (consumers.cuh). One warp fetches tiles, which depend on nothing (tiles.cuh), and three fetch x (inputs.cuh).
//   One of those three may prefetch tiles instead (prefetch.cuh).
// - Between blocks. There is no barrier and no fence, each of which would cost a trip through a saturated L2: the data
//   is its own flag (sync/mailbox.cuh). Each task has an x of its own that starts empty, and partial sums carry a tag.
//   Every output depends on the whole of its x, so a task's readers are done before the task after the next one writes
//   anything. Each value of the residual stays with one thread (norm/normalize.cuh).
// - Norms. In bfloat16, an RMSNorm writes x without its scale, and each block scales its sums of the GEMM instead.
// - Attention's mailboxes serve every layer. Their receiver empties them after it has written its output, and each
//   sender waits to see that before it sends again.
// - Deadlines. Every wait has one, except the consumers' waits for the ring, which the warp that fetches tiles watches.
// - Launch. Blocks wait for each other in both directions, so the launch is cooperative: all start together.
#include "backend/gpu/kernels/persistent/consumers.cuh"
#include "backend/gpu/kernels/persistent/inputs.cuh"
#include "backend/gpu/kernels/persistent/prologues.cuh"
#include "backend/gpu/kernels/persistent/tiles.cuh"
#include "backend/gpu/runtime/memory_speed.h"

namespace halfweight::gpu::persistent {
namespace {

static_assert(kPrologueWarps == kHeadWarps);

template <int D>
constexpr int kAttentionBytes = kHeadWarps * PageRing<D>::kBytes;

/// A block's shared memory, besides the rings of pages and tiles.
template <int D>
struct StaticMemory {
  DecodeMemory<D> decode;
  flat::RingControl ring;
  Progress progress;
  DeferredScales scales;
  RoundPlan plan;
  ItemCount requested;
};

template <DType T, int D>
__global__ void __maxnreg__(80) run_tasks(const __grid_constant__ Arguments args) {
  // Without this the compiler takes lane indices for signed numbers, and runs out of registers dividing them.
  __builtin_assume(threadIdx.x < kThreads);
  extern __shared__ __align__(kBankBytes) uint4 memory[];
  __shared__ StaticMemory<D> shared;
  if (threadIdx.x == 0) shared.requested.set(0);
  shared.progress.init();
  shared.scales.init();
  flat::init_ring<Any>(shared.ring);
  const Walker walker{uniform(round_up<u32>(shared_address(memory) + kAttentionBytes<D>, kSwizzleGroupBytes)),
                      uniform(shared_address(&shared.ring))};
  const int warp = warp_index();
  __syncthreads();

  if (warp < kFirstConsumer) {
    grow_registers<152>();
    run_prologues<T>(args, shared.decode, shared_address(memory), shared.progress, shared.scales);
  } else if (warp < kTileWarp) {
    shrink_registers<72>();
    consume<T>(args, walker, warp - kFirstConsumer, shared.progress, shared.scales);
  } else {
    shrink_registers<40>();
    if (warp == kTileWarp) return fetch_tiles(args, walker, shared.plan, shared.requested);
    const int input_warps = kInputWarps - (args.pacing.items_ahead > 0 ? 1 : 0);
    if (warp > kTileWarp + input_warps) return prefetch_tiles(args, shared.requested);
    fetch_inputs(args, walker, warp - kTileWarp - 1, input_warps);
  }
}

/// The dynamic shared memory that is not the ring's.
template <int D>
constexpr int kOtherBytes = kAttentionBytes<D> + kSwizzleGroupBytes + format::kTileOverread;

template <int D>
int ring_bytes(const DeviceInfo& device) {
  return device.shared_bytes - int{sizeof(StaticMemory<D>)} - kBankBytes - kOtherBytes<D>;
}

/// The figures are those that did best on an H100. Prefetching gains where the ring holds only a few items, and the
/// consumers are so much faster than memory that they catch up afterwards. Those of a bitmap are not.
/// A warp of its own prefetches int4 for one token; with more tokens, x cannot spare the warp.
Pacing pacing_for(const Task& first, int item_bytes, Stream stream) {
  constexpr int kBytesInFlight = 48 * 1024;
  constexpr int kLargeItemBytes = 32 * 1024;
  constexpr int kBytesPerCycle = 13;  // An SM's share of memory's speed.
  constexpr double kShareOfNominalSpeed = 0.82;
  const format::Codec codec = format::kCodecs.at(first.codec).codec;
  const double speed = kShareOfNominalSpeed * stream.context->shared<MemorySpeed>().bytes_per_second;
  const bool is_int4 = codec == format::Codec{format::Mask::kDense, format::ValueCode::kInt4};
  return {.items_in_flight = std::max(2, ceil_div(kBytesInFlight, std::max(1, item_bytes))),
          .items_prefetched = item_bytes >= kLargeItemBytes && !is_bitmap(codec) ? 2 : 0,
          .item_cycles = static_cast<std::uint32_t>(item_bytes / kBytesPerCycle),
          .items_ahead = is_int4 && first.gemm.tokens == 1 && speed > 0 ? 8 : 0,
          .byte_nanoseconds = static_cast<float>(1e9 * stream.device().multiprocessors / speed)};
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
  const int item_bytes = kPersistentTile.groups * mean_tile;
  // With fewer stages than warps for x, a warp could get two laps ahead, which a barrier's parity cannot show.
  const int stages = std::clamp(ceil_div(ring, Any::kXBytes + item_bytes), kInputWarps, flat::kMaxStages);
  for (Task& task : args.tasks) task.gemm.stages = stages, task.gemm.pool_bytes = ring - (stages * Any::kXBytes);
  args.pacing = pacing_for(args.tasks[0], item_bytes, stream);
  gpu::launch<run_tasks<T, D>>({.blocks = dim3(1, stream.device().multiprocessors),
                                .threads = kThreads,
                                .shared_bytes = static_cast<std::size_t>(kOtherBytes<D> + ring),
                                .cooperative = true},
                               stream, args);
}

template struct Kernel<DType::HALFWEIGHT_DTYPE, 64>;
template struct Kernel<DType::HALFWEIGHT_DTYPE, 128>;

}  // namespace halfweight::gpu::persistent
