// The grouped GEMM on tensor cores. The build compiles this once for each kernel set and codec.
//
// It has the warps, the ring and the barriers of gemm/flat_gemm.cu, and one block an SM. share.h divides the work.
//
// - Only the producer reads the list of chunks. It tells the consumers of each run of items through shared memory.
// - The block that starts a band collects the sums of its other splits in a fixed order, and applies the epilogue.
// - With large chunks, grouped_gather.cuh fetches the first GEMM's x.
// - Dependent launch. A layer's first GEMM awaits the routing before it releases the next kernel. So the second may
//   read the routing as soon as it starts, and awaits only its x.
#include <stdexcept>

#include "backend/gpu/kernels/experts/grouped_consumer.cuh"
#include "backend/gpu/kernels/experts/grouped_gather.cuh"

namespace halfweight::gpu {
namespace grouped {
namespace {

struct Arguments : Work {
  flat::Input x;
};

template <typename K>
__global__ void __maxnreg__(K::kRegisters) multiply(const __grid_constant__ Arguments args) {
  extern __shared__ std::uint8_t ring_memory[];
  __shared__ Control control;
  const bool gathers = K::kTokens == kLargeChunk && args.ungathered != nullptr;
  flat::init_ring<K>(control.ring, gathers ? kGatherWarps * kWarpSize : 0);
  const int warp = warp_index();
  const flat::Ring<K> ring(args, uniform(round_up<u32>(shared_address(ring_memory), kSwizzleGroupBytes)),
                           uniform(shared_address(&control.ring)));
  if (warp >= K::kConsumerWarps) {
    if constexpr (K::kWide) shrink_registers<K::kGroups == 3 ? 32 : 56>();
    const int producer = warp - K::kConsumerWarps;
    if (producer == 0) prepare_fetching(args, args.x);
    sync_warp();
    const Job<K> job(args);
    if (producer == 0) control.items = job.share.items();
    sync_named(0, K::kThreads);
    if constexpr (K::kTokens == kLargeChunk) {
      if (producer > 0 && gathers) return gather<K>(job, ring, producer - 1);
    }
    if (job.share.items() > 0) produce<K>(job, args.x, ring, control, producer);
  } else {
    if constexpr (K::kWide) grow_registers<K::kGroups == 3 ? 160 : 224>();
    sync_named(0, K::kThreads);
    const int items = uniform(control.items);
    if (items > 0) consume<K>(args, ring, control, items, warp);
  }
}

template <format::Codec C, DType T, int ChunkRows>
void launch_as(const PackedMatrix& matrix, const GroupedProblem& problem, Stream stream) {
  using K = flat::Config<Decoding<C.mask, C.values, T>, grouped_tile(kKernelSet, C, ChunkRows)>;
  const int x_rows = problem.shares_x ? 1 : problem.shape.choices();
  Arguments args{work_for(matrix, problem), flat::describe_input(problem.x, x_rows, matrix.columns, kRowStep<K>)};
  // The ring must leave room for the rest of `Control`, and with few tokens for `norm_and_choose`.
  const DeviceInfo device{.shared_bytes =
                              stream.device().shared_bytes - int{sizeof(Control) - sizeof(flat::RingControl)}};
  const std::size_t shared_bytes = flat::size_ring<K>(matrix, device, ChunkRows == kSmallChunk, args);
  launch<multiply<K>>(
      {.blocks = dim3(1, stream.device().multiprocessors), .threads = K::kThreads, .shared_bytes = shared_bytes},
      stream, args);
}

template <format::Codec C, DType T>
void launch_for_chunks(const PackedMatrix& matrix, const GroupedProblem& problem, Stream stream) {
  const int rows = problem.shape.chunk_rows;
  if (rows == kSmallChunk) return launch_as<C, T, kSmallChunk>(matrix, problem, stream);
  if (rows == kMediumChunk) return launch_as<C, T, kMediumChunk>(matrix, problem, stream);
  if constexpr (kKernelSet == KernelSet::kHopper) {
    if (rows == kLargeChunk) return launch_as<C, T, kLargeChunk>(matrix, problem, stream);
  }
  throw std::logic_error("no grouped kernel takes chunks of this size");
}

}  // namespace
}  // namespace grouped

constexpr format::Codec kCodec = format::find_codec(HALFWEIGHT_CODEC).value();

template <>
void launch_grouped<kKernelSet, kCodec>(const PackedMatrix& matrix, const GroupedProblem& problem, Stream stream) {
  with_dtype<kCodec>(matrix,
                     [&]<format::Codec C, DType T>() { grouped::launch_for_chunks<C, T>(matrix, problem, stream); });
}

}  // namespace halfweight::gpu
