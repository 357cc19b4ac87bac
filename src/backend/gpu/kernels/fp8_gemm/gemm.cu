// The GEMM on Hopper's FP8 tensor cores. It multiplies the same tiles as the flat kernel does, so an FP8 or int4 matrix
// lies in memory once and is never unpacked.
//
// The weights are the tensor cores' A operand, and pass through registers. A lane's weights in a tile are not the
// consecutive columns that the instruction expects, so `Input` has the columns of x in the same order instead.
//
// `PlainProblem` runs 16-bit operands through the same pipeline.
//
// - Blocks. One runs on each SM and works through its segments. The two blocks of a cluster take different rows for the
//   same tokens, and share each copy of x.
// - Warps. Two consumer warpgroups each own one tile of every item. One thread of a third warpgroup is the producer.
//   It also works out the segments, and hands each to the consumers as an `Assignment`.
// - Barriers. A stage's `full` counts the producer and the bytes of both blocks' copies. Its `empty` counts the
//   consumer warps of both blocks. No block waits for one outside its cluster.
// - Dependent launch. Before the previous kernel has ended, the producer only brings the first tiles into L2.
#include "backend/gpu/kernels/fp8_gemm/consumer.cuh"
#include "backend/gpu/kernels/fp8_gemm/producer.cuh"

namespace halfweight::gpu::fp8 {
namespace {

constexpr int kThreads = (kBlockGroups + 1) * kWarpgroupSize;

template <int Tokens, typename Tiles>
__global__ void __launch_bounds__(kThreads, 1) multiply(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(kSwizzleGroupBytes) std::uint8_t memory[];
  using S = typename Consumer<Tokens, Tiles>::Memory;
  using Items = std::conditional_t<Consumer<Tokens, Tiles>::kIsPlain, PlainItems<S>, PackedItems<S>>;
  auto& shared = *reinterpret_cast<S*>(memory);
  if (!args.yields_idle_sms) release_next_kernel();
  const int warp = warp_index();
  // The lanes of one warp would initialize their barriers one after the other.
  static_assert(S::kStages <= kThreads / kWarpSize);
  if (warp < S::kStages && elect_one()) {
    init_barrier(shared_address(shared.full + warp), 1);
    init_barrier(shared_address(shared.empty + warp), kClusterBlocks * kConsumerWarps);
  }
  meet_cluster();

  if (warp >= kConsumerWarps) {
    shrink_registers<40>();
    if (threadIdx.x == kConsumerWarps * kWarpSize) produce<Items>(args, shared);
  } else {
    grow_registers<232>();
    await_inputs();
    Consumer<Tokens, Tiles>(args, shared, warp).run();
  }
}

CUtensorMap describe_output(const Problem& problem) {
  const StreamK& schedule = problem.schedule;
  const int pitch = pitch_of(problem.weights.rows);
  if (problem.epilogue.out != nullptr) {
    const int inputs = inputs_of(problem.epilogue.activation);
    return map_boxes(problem.epilogue.out, {pitch / inputs, problem.tokens}, pitch / inputs, kBoxTokens,
                     box_columns(inputs == 2));
  }
  if (has_whole_bands(schedule)) return map_boxes(problem.sums, {pitch, problem.tokens}, pitch, kBoxTokens);
  const auto partials = static_cast<int>(schedule.floats() / schedule.partial_floats());
  return map_boxes(problem.sums, {kBandRows, schedule.chunk_tokens, partials}, kBandRows, kBoxTokens);
}

template <typename Tiles, std::size_t Index = 0>
void launch_from(const Arguments& args, Stream stream) {
  constexpr int kTokens = kChunkTokens[Index];
  if constexpr (kTokens < (Tiles::kHasGroupScales ? kMostGroupedTokens : kChunkTokens.back())) {
    if (args.schedule.chunk_tokens != kTokens) return launch_from<Tiles, Index + 1>(args, stream);
  }
  const int clusters =
      std::min(stream.device().multiprocessors / kClusterBlocks, args.schedule.splits * args.schedule.chunks);
  launch<multiply<kTokens, Tiles>>({.blocks = dim3(clusters * kClusterBlocks),
                                    .threads = kThreads,
                                    .shared_bytes = sizeof(Shared<kTokens, Tiles::kHasGroupScales>),
                                    .cluster = kClusterBlocks},
                                   stream, args);
}

}  // namespace

void launch_gemm(const Problem& problem, Stream stream) {
  Arguments args{problem, describe_output(problem)};
  if (args.epilogue.out == nullptr) args.epilogue = {};  // Whoever adds up the sums also adds the bias.
  if (args.weights.has_group_scales()) return launch_from<Fp8Tiles<true>>(args, stream);
  if (args.weights.type == format::LevelType::kFp8) return launch_from<Fp8Tiles<false>>(args, stream);
  if (args.weights.dtype == DType::kBFloat16) return launch_from<Int4Tiles<DType::kBFloat16>>(args, stream);
  launch_from<Int4Tiles<DType::kFloat16>>(args, stream);
}

void launch_gemm(const PlainProblem& problem, Stream stream) {
  const auto& [weights, x, rows, columns, tokens, epilogue, out_pitch] = problem;
  const int inputs = inputs_of(epilogue.activation);
  Arguments args{};
  args.weights = {.rows = rows, .columns = columns};
  args.tokens = tokens;
  args.schedule = schedule(stream.device(), problem);
  args.epilogue = epilogue;
  args.out = map_boxes(epilogue.out, {rows / inputs, tokens}, out_pitch, kBoxTokens, box_columns(inputs == 2));
  args.plain_weights = map_boxes(weights, {columns, rows}, pitch_of(columns), kBlockGroups * format::kTileRows);
  args.plain_x = map_boxes(x, {columns, tokens}, pitch_of(columns), args.schedule.chunk_tokens / kClusterBlocks);
  launch_from<PlainTiles>(args, stream);
}

}  // namespace halfweight::gpu::fp8
