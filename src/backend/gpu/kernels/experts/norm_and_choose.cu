// For a few tokens on Hopper, one kernel does the norm before a mixture, the router's GEMM and the choice of experts.
// As three kernels they would take over twice as long, nearly all of it in waiting for each other.
//
// A cluster takes a token. Each block normalizes a few columns of tiles' worth of its channels, and multiplies them by
// those columns of the router, which it has fetched while the kernel before still ran. It posts its partial logits to
// the first block, which adds them up in a fixed order and chooses. The router is `dense16`, so it needs no decoder.
#include "backend/gpu/kernels/experts/choose.cuh"
#include "backend/gpu/kernels/norm/cluster_sums.cuh"
#include "backend/gpu/kernels/norm/normalize.cuh"

namespace halfweight::gpu {
namespace {

constexpr int kThreads = kMaxRouterColumns * kWarpSize;
static_assert(kRouterBlocks <= kMaxCluster && kMaxRouterColumns == format::kStrips);
static_assert(4 * kWarpSize == format::kTileColumns, "a warp normalizes the channels of one column of tiles");
/// A block has to fit on an SM beside one of fused_experts.cu.
constexpr int kRegisters = 112;
/// The norm has this many sums in flight. On 132 SMs, a GEMM of 2048 rows leaves 16 or 17 for each.
constexpr int kDepth = 17;

struct Arguments {
  NormArguments norm;
  RouteArguments route;
  TileView router;
  /// The columns of tiles that a block takes, if that many are left.
  int block_columns;
};

/// Sends a token's experts to every inbox of a `Handover`. A thread takes one slot of several inboxes.
class ChoiceSender {
 public:
  __device__ ChoiceSender(const RouteArguments& route, int token)
      : slot_(static_cast<int>(threadIdx.x % route.shape.chosen)),
        stride_(kThreads / route.shape.chosen),
        first_(static_cast<int>(threadIdx.x / route.shape.chosen)),
        end_(first_ < stride_ ? route.handover.blocks : 0),
        to_(route.handover.inboxes + (token * route.shape.chosen) + slot_) {}

  __device__ void send_from(const Ranking& ranking, bool pads) const {
    const u32 expert = pads ? kNoExpert : ranking.expert_at(slot_);
    for (int block = first_; block < end_; block += stride_) send(row_at(to_, block, kInboxWords), expert);
  }

 private:
  int slot_;
  int stride_;
  int first_;
  int end_;
  u32* to_;
};

/// The blocks that do not choose call it.
__device__ void empty_activations(const RouteArguments& route, int token) {
  const int pieces = route.shape.chosen * route.handover.pitch * int{sizeof(Half)} / int{sizeof(uint4)};
  uint4* const boxes = row_at(reinterpret_cast<uint4*>(route.handover.activations), token, pieces);
  for (u32 piece = ((blockIdx.x - 1) * kThreads) + threadIdx.x; piece < pieces;
       piece += (kRouterBlocks - 1) * kThreads) {
    empty(boxes + piece);
  }
}

/// Adds up the logits of a strip in each of two rows of tiles, from some consecutive tiles and their part of x. Lane
/// 4 * i + j returns that of row i + j % 2 * 8 in the strip of `rows[j / 2]`.
template <DType T>
__device__ float multiply_strips(const u32 (&rows)[2], u32 tile_bytes, int columns, u32 x) {
  const int lane = lane_index();
  float sums[2][2][4] = {};
#pragma unroll 1
  for (int column = 0; column < columns; ++column) {
#pragma unroll
    for (int step = 0; step < format::kSteps; step += 2) {
      // Every row of the four matrices is the token, so every column of the sums is the same.
      Fragment b;
      load_matrices(
          b, x + (((column * format::kTileColumns) + (step * format::kStepSize) + (lane / 8 * 8)) * sizeof(Half)));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 a = shared_at<uint4>(rows[i / 2] + (column * tile_bytes) +
                                         format::dense16_at(warp_index(), step + (i % 2), lane));
        mma<T>(sums[i / 2][i % 2], {a.x, a.y, a.z, a.w}, b[i % 2 * 2], b[(i % 2 * 2) + 1]);
      }
    }
  }
  const auto logit = [&](const float (&parts)[2][4]) {
    const float upper = parts[0][0] + parts[1][0];
    const float lower = parts[0][2] + parts[1][2];
    return lane % 2 == 0 ? upper : lower;
  };
  const float first = logit(sums[0]);
  const float second = logit(sums[1]);
  return lane % 4 < 2 ? first : second;
}

template <DType T>
__global__ void __maxnreg__(kRegisters) norm_and_choose(const __grid_constant__ Arguments args) {
  // The block's tiles, row by row; the partial logits, as [block][expert]; and the ranking.
  extern __shared__ __align__(kBankBytes) std::uint8_t memory[];
  __shared__ ClusterSums sums;
  __shared__ alignas(uint4) uint2 x[kThreads];
  __shared__ u64 barriers[2];
  release_next_kernel();
  const TileView& router = args.router;
  const auto token = static_cast<int>(blockIdx.y);
  const auto thread = static_cast<int>(threadIdx.x);
  const int first_column = static_cast<int>(blockIdx.x) * args.block_columns;
  const int columns = max(0, min(args.block_columns, router.tiles_per_row - first_column));
  const int padded_experts = router.tile_rows * format::kTileRows;
  const u32 tile_bytes = router.stride * format::kTileAlignment;
  const u32 row_bytes = args.block_columns * tile_bytes;
  const u32 fetched = shared_address(&barriers[0]);
  const u32 posted = shared_address(&barriers[1]);
  auto* const parts = reinterpret_cast<float*>(memory + (router.tile_rows * row_bytes));
  const Ranking ranking(parts + (kRouterBlocks * padded_experts), args.route.shape.experts);

  if (thread < 2) sums.sums[thread].prepare();
  if (thread == kWarpSize) {
    init_barrier(fetched, 1), init_barrier(posted, 1);
    arrive_expecting(posted, kRouterBlocks * padded_experts * sizeof(float));
    arrive_expecting(fetched, router.tile_rows * columns * tile_bytes);
    for (int row = 0; row < router.tile_rows && columns > 0; ++row) {
      const std::uint8_t* const from = router.tile(((row * router.tiles_per_row) + first_column) * router.stride);
      stream_bulk(shared_address(memory) + (row * row_bytes), from, columns * tile_bytes, fetched);
    }
  }
  const bool pads = is_padding(args.route, token);
  const float* const bias = args.route.logits.bias;
  const float first_bias = bias != nullptr && thread < args.route.shape.experts ? bias[thread] : 0;
  // A warp without a column gets channels past the end, which count as zeros.
  const int channel = warp_index() < columns ? (first_column * format::kTileColumns) + (4 * thread) : kMaxHiddenSize;
  uint2 normed{};
  const ChoiceSender sender(args.route, token);
  const auto await = [&] {
    __syncwarp();
    meet_cluster();
    await_inputs();
  };
  normalize<false, 1, kDepth>(args.norm, token, channel, sums, await, &normed);
  x[thread] = normed;
  __syncthreads();

  await_phase(fetched, 0);
#pragma unroll 1
  for (int first = 0; first < router.tile_rows; first += 2) {
    const auto tiles = [&](int row) { return shared_address(memory) + (min(row, router.tile_rows - 1) * row_bytes); };
    const float logit = multiply_strips<T>({tiles(first), tiles(first + 1)}, tile_bytes, columns, shared_address(x));
    const int lane = lane_index();
    const int row = first + (lane % 4 / 2);
    const int expert = (row * format::kTileRows) + (warp_index() * format::kStepSize) + (lane % 2 * 8) + (lane / 4);
    if (row < router.tile_rows) post(0, shared_address(parts + (blockIdx.x * padded_experts) + expert), logit, posted);
    __syncwarp();
  }
  if (blockIdx.x > 0) return empty_activations(args.route, token);

  await_phase(posted, 0);
  for (int expert = thread; expert < args.route.shape.experts; expert += kThreads) {
    float logit = expert == thread || bias == nullptr ? first_bias : bias[expert];
#pragma unroll
    for (int block = 0; block < kRouterBlocks; ++block) logit += parts[(block * padded_experts) + expert];
    ranking.set_logit(expert, logit);
  }
  rank_experts(args.route.shape.experts, ranking);
  // The fused kernel counts on a single token's choices.
  sender.send_from(ranking, pads && args.route.shape.tokens > 1);
  write_choices(args.route, token, pads, ranking);
}

}  // namespace

template <>
void launch_norm_and_choose<kKernelSet>(const NormArguments& norm, const PackedMatrix& router,
                                        const RouteArguments& route, Stream stream) {
  const Arguments args{norm, route, router.view(), ceil_div(router.view().tiles_per_row, kRouterBlocks)};
  const std::size_t row_bytes =
      (args.block_columns * router.largest_tile) + (sizeof(float) * kRouterBlocks * format::kTileRows);
  const Grid grid{.blocks = dim3(kRouterBlocks, route.shape.tokens),
                  .threads = kThreads,
                  .shared_bytes = (args.router.tile_rows * row_bytes) + Ranking::bytes(route.shape.experts),
                  .cluster = kRouterBlocks};
  if (norm.dtype == DType::kBFloat16) return launch<norm_and_choose<DType::kBFloat16>>(grid, stream, args);
  launch<norm_and_choose<DType::kFloat16>>(grid, stream, args);
}

}  // namespace halfweight::gpu
