// Runs the shared rules (backend/pruning_rules.h) on the GPU. Only integers are summed by atomics, so results repeat.
#define HALFWEIGHT_PORTABLE

#include "backend/gpu/linear/product.h"
#include "backend/gpu/pruning/kernels.h"
#include "backend/gpu/values.cuh"

namespace halfweight::gpu {
namespace {

using pruning::Band;
using pruning::kBandColumns;
using pruning::kBuckets;

constexpr int kTokenLanes = 32;
constexpr int kReverseThreads = 256;
constexpr int kRowsPerBlock = 32;

/// A block takes 64 channels. A lane takes two of them, and a warp every `kTokenLanes`th token.
__global__ void __launch_bounds__(kWarpSize* kTokenLanes) squares(const TapInput input, int columns, double* sums) {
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

__global__ void reverse(const float* from, std::int64_t count, float scale, float* to) {
  const std::int64_t i = (std::int64_t{blockIdx.x} * kReverseThreads) + threadIdx.x;
  if (i < count) to[i] = scale * from[count - 1 - i];
}

/// Calls `visit(key, position)` for this thread's column in each of the block's rows.
template <typename Visit>
__device__ void for_each_key(const Band& band, Visit visit) {
  const auto i = static_cast<int>(threadIdx.x);
  if (i >= band.width) return;
  const std::int64_t first = std::int64_t{blockIdx.x} * kRowsPerBlock;
  for (std::int64_t row = first; row < first + kRowsPerBlock && row < band.rows; ++row) {
    visit(band.key(row, i), band.position(row, i));
  }
}

__global__ void count(const Band band, unsigned long long* histogram) {
  __shared__ unsigned counts[kBuckets];
  for (unsigned i = threadIdx.x; i < kBuckets; i += kBandColumns) counts[i] = 0;
  __syncthreads();
  for_each_key(band, [&](pruning::Key key, std::int64_t) { atomicAdd(&counts[pruning::bucket_of(key)], 1U); });
  __syncthreads();
  for (unsigned i = threadIdx.x; i < kBuckets; i += kBandColumns) {
    if (counts[i] > 0) atomicAdd(&histogram[i], static_cast<unsigned long long>(counts[i]));
  }
}

__global__ void gather(const Band band, int bucket, pruning::Rank* ranks, unsigned long long* size) {
  for_each_key(band, [&](pruning::Key key, std::int64_t position) {
    if (pruning::bucket_of(key) == bucket) ranks[atomicAdd(size, 1ULL)] = pruning::rank_of(key, position);
  });
}

/// A thread for each row. A warp's threads read the factor in step.
__global__ void sweep(const Band band, const pruning::Choice choice) {
  const std::int64_t row = (std::int64_t{blockIdx.x} * kRowsPerBlock) + threadIdx.x;
  if (row < band.rows) pruning::sweep_row(band, row, choice);
}

unsigned blocks_of(const Band& band) { return ceil_div<std::int64_t>(band.rows, kRowsPerBlock); }
void check_launch() { check(cudaGetLastError(), "pruning"); }

}  // namespace

void launch_squares(const TapInput& input, int columns, double* sums) {
  squares<<<ceil_div(columns, 2 * kWarpSize), dim3(kWarpSize, kTokenLanes), 0,
            static_cast<cudaStream_t>(input.stream)>>>(input, columns, sums);
  check_launch();
}

void launch_reverse(const float* from, std::int64_t count, float scale, float* to, cudaStream_t stream) {
  const auto blocks = static_cast<unsigned>(ceil_div<std::int64_t>(count, kReverseThreads));
  reverse<<<blocks, kReverseThreads, 0, stream>>>(from, count, scale, to);
  check_launch();
}

void launch_count(const Band& band, unsigned long long* histogram, cudaStream_t stream) {
  count<<<blocks_of(band), kBandColumns, 0, stream>>>(band, histogram);
  check_launch();
}

void launch_gather(const Band& band, int bucket, pruning::Rank* ranks, unsigned long long* size, cudaStream_t stream) {
  gather<<<blocks_of(band), kBandColumns, 0, stream>>>(band, bucket, ranks, size);
  check_launch();
}

void launch_sweep(const Band& band, const pruning::Choice& choice, cudaStream_t stream) {
  sweep<<<blocks_of(band), kRowsPerBlock, 0, stream>>>(band, choice);
  check_launch();
}

}  // namespace halfweight::gpu
