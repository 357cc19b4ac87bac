// Runs the shared rules (backend/pruning_*.h) on the GPU. Only integers are summed by atomics,
// so results repeat.
#define HALFWEIGHT_PORTABLE

#include "backend/gpu/kernels/common/values.cuh"
#include "backend/gpu/pruning/kernels.h"

namespace halfweight::gpu {
namespace {

using pruning::Band;
using pruning::kBandColumns;
using pruning::kBuckets;

constexpr int kTokenLanes = 32;
constexpr int kThreads = 256;
/// Enough to repay clearing and adding up a block's own histogram.
constexpr std::int64_t kKeysPerBlock = 8192;
constexpr int kRowsPerBlock = 32;

/// A block takes 64 channels. A lane takes two of them, and a warp every `kTokenLanes`th token.
__global__ void __launch_bounds__(kWarpSize* kTokenLanes) squares(const GpuTapInput input, int columns, double* sums) {
  __shared__ double partial[kTokenLanes][2 * kWarpSize];
  const auto lane = static_cast<int>(threadIdx.x);
  const auto warp = static_cast<int>(threadIdx.y);
  const int column = 2 * ((static_cast<int>(blockIdx.x) * kWarpSize) + lane);
  double even = 0;
  double odd = 0;
  if (column < columns) {  // The pitch is even, so the last pair is there even if its second channel is not.
    const Half* x = static_cast<const Half*>(input.values) + column;
#pragma unroll 8
    for (int token = warp; token < input.tokens; token += kTokenLanes) {
      const u32 pair = *reinterpret_cast<const u32*>(row_at(x, token, pitch_of(columns)));
      const double low = widen_half(pair & 0xFFFFU, input.dtype);
      const double high = widen_half(pair >> 16U, input.dtype);
      even += low * low;
      odd += high * high;
    }
  }
  partial[warp][2 * lane] = even;
  partial[warp][(2 * lane) + 1] = odd;
  __syncthreads();

  if (warp >= 2 || column + warp >= columns) return;
  double total = 0;
  for (const auto& share : partial) total += share[(2 * lane) + warp];
  sums[column + warp] += total;
}

/// A block for each token.
__global__ void widen_input(const GpuTapInput input, int columns, float* to) {
  const std::int64_t token = blockIdx.x;
  for (auto column = static_cast<int>(threadIdx.x); column < columns; column += kThreads) {
    to[(token * columns) + column] = widen_half(input.values[(token * pitch_of(columns)) + column], input.dtype);
  }
}

__global__ void add_scaled(const float* from, std::int64_t count, float scale, float* to) {
  const std::int64_t i = (std::int64_t{blockIdx.x} * kThreads) + threadIdx.x;
  if (i < count) to[i] += scale * from[i];
}

__global__ void reverse(const float* from, std::int64_t count, float scale, float* to) {
  const std::int64_t i = (std::int64_t{blockIdx.x} * kThreads) + threadIdx.x;
  if (i < count) to[i] = scale * from[count - 1 - i];
}

/// A block for each column.
__global__ void reorder(const float* sums, std::int64_t size, const std::int32_t* order, float* to) {
  const std::int64_t column = blockIdx.x;
  for (std::int64_t row = threadIdx.x; row < size; row += kThreads) {
    to[(column * size) + row] = pruning::reordered_sum(sums, size, order, row, column);
  }
}

__global__ void count(const pruning::Key* keys, std::int64_t size, const pruning::RankRange range,
                      unsigned long long* histogram) {
  __shared__ unsigned counts[kBuckets];
  for (unsigned i = threadIdx.x; i < kBuckets; i += kThreads) counts[i] = 0;
  __syncthreads();
  const std::int64_t first = blockIdx.x * kKeysPerBlock;
  for (std::int64_t at = first + threadIdx.x; at < first + kKeysPerBlock && at < size; at += kThreads) {
    const pruning::Rank bucket = range.bucket_of(pruning::rank_of(keys[at], at));
    if (bucket < kBuckets) atomicAdd(&counts[bucket], 1U);
  }
  __syncthreads();
  for (unsigned i = threadIdx.x; i < kBuckets; i += kThreads) {
    if (counts[i] > 0) atomicAdd(&histogram[i], static_cast<unsigned long long>(counts[i]));
  }
}

/// A block for each row, and a thread for each of the band's columns.
__global__ void score(const Band band, pruning::Key* keys) {
  const auto i = static_cast<int>(threadIdx.x);
  if (i < band.width) keys[band.position(blockIdx.x, i)] = band.key(blockIdx.x, i);
}

/// A thread for each row. A warp's threads read the factor in step.
__global__ void sweep(const Band band, const pruning::Choice choice) {
  const std::int64_t row = (std::int64_t{blockIdx.x} * kRowsPerBlock) + threadIdx.x;
  if (row < band.rows) pruning::sweep_row(band, row, choice);
}

/// A thread for each row, as in `sweep`.
__global__ void round_band(const Band band, const pruning::Grids grids) {
  const std::int64_t row = (std::int64_t{blockIdx.x} * kRowsPerBlock) + threadIdx.x;
  if (row < band.rows) pruning::round_row(band, row, grids);
}

/// A block for each row.
__global__ void admm(const pruning::AdmmState state, pruning::AdmmPass pass, const pruning::Choice choice) {
  for (auto column = static_cast<int>(threadIdx.x); column < state.columns; column += kThreads) {
    state.apply(pass, choice, blockIdx.x, column);
  }
}

unsigned blocks_for(std::int64_t items, std::int64_t per_block = 1) { return ceil_div(items, per_block); }
void check_launch() { check(cudaGetLastError(), "pruning"); }

}  // namespace

void launch_squares(const GpuTapInput& input, int columns, double* sums) {
  squares<<<ceil_div(columns, 2 * kWarpSize), dim3(kWarpSize, kTokenLanes), 0,
            static_cast<cudaStream_t>(input.stream)>>>(input, columns, sums);
  check_launch();
}

void launch_widen(const GpuTapInput& input, int columns, float* to) {
  widen_input<<<blocks_for(input.tokens), kThreads, 0, static_cast<cudaStream_t>(input.stream)>>>(input, columns, to);
  check_launch();
}

void launch_add(const float* from, std::int64_t count, float scale, float* to, cudaStream_t stream) {
  add_scaled<<<blocks_for(count, kThreads), kThreads, 0, stream>>>(from, count, scale, to);
  check_launch();
}

void launch_reverse(const float* from, std::int64_t count, float scale, float* to, cudaStream_t stream) {
  reverse<<<blocks_for(count, kThreads), kThreads, 0, stream>>>(from, count, scale, to);
  check_launch();
}

void launch_reorder(const float* sums, std::int64_t size, const std::int32_t* order, float* to, cudaStream_t stream) {
  reorder<<<blocks_for(size), kThreads, 0, stream>>>(sums, size, order, to);
  check_launch();
}

void launch_count(const pruning::Key* keys, std::int64_t size, pruning::RankRange range, unsigned long long* histogram,
                  cudaStream_t stream) {
  count<<<blocks_for(size, kKeysPerBlock), kThreads, 0, stream>>>(keys, size, range, histogram);
  check_launch();
}

void launch_score(const Band& band, pruning::Key* keys, cudaStream_t stream) {
  score<<<blocks_for(band.rows), kBandColumns, 0, stream>>>(band, keys);
  check_launch();
}

void launch_sweep(const Band& band, const pruning::Choice& choice, cudaStream_t stream) {
  sweep<<<blocks_for(band.rows, kRowsPerBlock), kRowsPerBlock, 0, stream>>>(band, choice);
  check_launch();
}

void launch_round(const Band& band, const pruning::Grids& grids, cudaStream_t stream) {
  round_band<<<blocks_for(band.rows, kRowsPerBlock), kRowsPerBlock, 0, stream>>>(band, grids);
  check_launch();
}

void launch_admm(const pruning::AdmmState& state, pruning::AdmmPass pass, const pruning::Choice& choice,
                 cudaStream_t stream) {
  admm<<<blocks_for(state.rows), kThreads, 0, stream>>>(state, pass, choice);
  check_launch();
}

}  // namespace halfweight::gpu
