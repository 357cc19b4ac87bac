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

struct Arguments {
  NormArguments norm;
  RouteArguments route;
  TileView router;
  /// The columns of tiles that a block takes, if that many are left.
  int block_columns;
};

/// Returns the logits of rows lane / 4 and lane / 4 + 8 of a strip, from some consecutive tiles and their part of x.
template <DType T>
__device__ float2 multiply_strip(u32 tiles, u32 tile_bytes, int columns, u32 x) {
  const int lane = lane_index();
  float sums[2][4] = {};
  for (int column = 0; column < columns; ++column, tiles += tile_bytes, x += format::kTileColumns * sizeof(Half)) {
#pragma unroll
    for (int step = 0; step < format::kSteps; ++step) {
      const uint4 a = shared_at<uint4>(tiles + format::dense16_at(warp_index(), step, lane));
      const u32 b = x + (((step * format::kStepSize) + (lane % 4 * 2)) * sizeof(Half));
      mma<T>(sums[step % 2], {a.x, a.y, a.z, a.w}, shared_at<u32>(b), shared_at<u32>(b + (8 * sizeof(Half))));
    }
  }
  return {sums[0][0] + sums[1][0], sums[0][2] + sums[1][2]};
}

template <DType T>
__global__ void __launch_bounds__(kThreads, 1) norm_and_choose(const __grid_constant__ Arguments args) {
  // The block's tiles, row by row; the partial logits, as [block][expert]; and the ranking.
  extern __shared__ __align__(kBankBytes) std::uint8_t memory[];
  __shared__ ClusterSums sums;
  __shared__ uint2 x[kThreads];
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
  const auto await = [] {
    __syncwarp();
    meet_cluster();
    await_inputs();
  };
  normalize<false>(args.norm, token, channel, sums, await, &normed);
  x[thread] = normed;
  __syncthreads();

  await_phase(fetched, 0);
  for (int row = 0; row < router.tile_rows; ++row) {
    const float2 logits =
        multiply_strip<T>(shared_address(memory) + (row * row_bytes), tile_bytes, columns, shared_address(x));
    // All four lanes of a row have the same logits.
    const int half = lane_index() % 4;
    const int expert = (row * format::kTileRows) + (warp_index() * format::kStepSize) + (8 * half) + (lane_index() / 4);
    if (half < 2)
      post(0, shared_address(parts + (blockIdx.x * padded_experts) + expert), half == 0 ? logits.x : logits.y, posted);
    __syncwarp();
  }
  if (blockIdx.x > 0) return;

  await_phase(posted, 0);
  for (int expert = thread; expert < args.route.shape.experts; expert += kThreads) {
    float logit = expert == thread || bias == nullptr ? first_bias : bias[expert];
#pragma unroll
    for (int block = 0; block < kRouterBlocks; ++block) logit += parts[(block * padded_experts) + expert];
    ranking.set_logit(expert, logit);
  }
  choose_experts(args.route, token, pads, ranking);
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
